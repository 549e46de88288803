"""A quantised model as a compressed-tensors checkpoint."""

from __future__ import annotations

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from onedpy.torch import floats, kinds, shards, surgery
from onedpy.torch.checkpoints import compressed, integers
from onedpy.torch.pretrained import is_pretrained
from onedpy.torch.schemes import scheme_named
from onedpy.torch.selection import quantised_sites
from onedpy.transformers.formats.compressed import GROUP_SIZES, describe
from onedpy.transformers.originals import Inexpressible, Matrix, in_original_names

MISREAD_IN_EXPERTS = ("nvfp4", "mxfp8")
"""transformers drops the global scale of an expert in the first, and takes the second's exponents
for scales."""
SMALLEST_USUAL_GROUP = 16
"""In smaller groups, the scales make a file notably larger."""

_log = logging.getLogger(__name__)


def as_compressed_tensors(
    model: Any, float_tensors: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The checkpoint's tensors and its `quantization_config`. Raises Inexpressible."""
    _check_expressible(model)
    tensors, matrices = in_original_names(model, float_tensors)
    ignored = {k.removesuffix(".weight") for k, t in tensors.items() if _is_weight(k, t)}
    modules = model.named_modules(remove_duplicate=False)
    ignored.update(name for name, module in modules if floats.is_linear(module))
    ignored.difference_update(name for matrix in matrices for name in matrix.names)

    # transformers reads all the experts by one group's description, so they are written alike.
    experts = [matrix for matrix in matrices if matrix.kind is kinds.EXPERTS]
    batches = [[matrix] for matrix in matrices if matrix.kind is not kinds.EXPERTS]
    groups: dict[str, list[Matrix]] = defaultdict(list)
    for batch in filter(None, [*batches, experts]):
        groups[json.dumps(_write(batch, tensors))] += batch
    return tensors, _config(groups, sorted(ignored))


def _is_weight(key: str, tensor: Tensor) -> bool:
    return tensor.ndim == 2 and key.endswith(".weight")


def _check_expressible(model: Any) -> None:
    is_tied = tie_test(model)
    expert_formats: set[tuple[str, int | None]] = set()
    for name, *aliases in quantised_sites(model):
        module = model.get_submodule(name)
        kind = kinds.of(module)
        layers = kind.layers(module).values()
        if aliases or is_tied(name):
            raise Inexpressible(f"{name} shares its quantised weight")
        if floats.is_transposed(kinds.float_class(module)):
            raise Inexpressible(f"{name} is a Conv1D")
        if any(layer.input_order is not None for layer in layers):
            raise Inexpressible(f"{name} has act-order")
        if kind is kinds.EMBEDDING and scheme_named(module.table.scheme).activations:
            raise Inexpressible(f"{name} is an embedding in a scheme that quantises activations")
        if kind is kinds.EXPERTS:
            if module.has_bias:
                raise Inexpressible(f"{name} are experts with biases")
            expert_formats.update((layer.scheme, layer.group_size) for layer in layers)
    if len(expert_formats) > 1:
        raise Inexpressible("transformers would read all the experts in one scheme")
    for scheme, _ in expert_formats:
        if scheme in MISREAD_IN_EXPERTS:
            raise Inexpressible(f"transformers would misread the scales of experts in {scheme}")


def tie_test(model: Any) -> Callable[[str], bool]:
    """A test of whether transformers would tie a module's weight as it loads the model."""
    patterns = [
        kinds.path(prefix, pattern)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if is_pretrained(module) and getattr(module.config, "tie_word_embeddings", False)
        for pair in (surgery.float_value(module, "_tied_weights_keys") or {}).items()
        for pattern in pair
    ]
    return lambda name: any(re.match(pattern, f"{name}.weight") for pattern in patterns)


def _write(batch: list[Matrix], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], int | None]:
    """Add matrices of one scheme to `tensors`.

    Returns their entry of `config_groups`, and their true group size if that entry has another.
    """
    format, size = batch[0].stored.format, _group_size(batch)
    with_zero_points = compressed.is_packed(format.scheme) and any(
        integers.zero_points_of(matrix.stored) is not None for matrix in batch
    )
    true_size = None if size == format.group_size else format.group_size
    for (name, *_), stored, _ in batch:
        stored = shards.regrouped(stored, size) if size and true_size else stored
        written = compressed.write(stored, with_zero_points=with_zero_points)
        tensors.update((f"{name}.{key}", tensor) for key, tensor in written.items())
    return describe(format.scheme, size, list(written)), true_size


def _group_size(batch: list[Matrix]) -> int | None:
    """The size of the groups that are written, or None for one scale for each output.

    compressed-tensors has no partial groups, so a scale may be repeated over smaller ones.
    """
    format = batch[0].stored.format
    size, widths = format.group_size, {matrix.stored.format.in_features for matrix in batch}
    if size is None or all(k % size == 0 for k in widths):
        return size
    if not format.recipe.is_group_size_free:
        raise Inexpressible(f"{batch[0].names[0]} has a partial group in {format.scheme}")
    if max(widths) < size:
        return None
    if (written := math.gcd(size, *widths)) < SMALLEST_USUAL_GROUP:
        _log.warning(
            "%s is saved with a scale for each %d of its inputs, since compressed-tensors has no "
            "partial groups. A group_size that divides its inputs gives a smaller file",
            batch[0].names[0],
            written,
        )
    return written


def _config(groups: dict[str, list[Matrix]], ignored: list[str]) -> dict[str, Any]:
    def linear_layers(key: str) -> int:
        return sum(matrix.kind is kinds.LINEAR for matrix in groups[key])

    described, true_sizes = {}, {}
    for index, key in enumerate(sorted(groups, key=linear_layers, reverse=True)):
        targets = (t for matrix in groups[key] for t in _targets(matrix, is_default=index == 0))
        fields, true_size = json.loads(key)
        described[f"group_{index}"] = {"targets": list(dict.fromkeys(targets)), **fields}
        if true_size:
            true_sizes[f"group_{index}"] = true_size
    packings = {group["format"] for group in described.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": described,
        "ignore": ignored,
        **({GROUP_SIZES: true_sizes} if true_sizes else {}),
    }


def _targets(matrix: Matrix, *, is_default: bool) -> tuple[str, ...]:
    """The default group takes every linear layer that no other names, and that is not ignored."""
    if is_default and matrix.kind is not kinds.EMBEDDING:
        return ("Linear",)
    if matrix.kind is kinds.EXPERTS:
        return ("re:" + re.sub(r"\b\d+\b", r"\\d+", re.escape(matrix.names[0])) + "$",)
    return matrix.names
