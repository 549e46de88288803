"""What `save_pretrained` of transformers does with a model's tensors."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch import nn

import onedpy as od

OLDEST_TRANSFORMERS = (5, 17)


def is_pretrained(module: nn.Module) -> bool:
    """Whether this is a model of transformers, which need not be installed."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def adapt_saving(model: nn.Module, *, is_quantised: bool) -> None:
    """Have `save_pretrained` write a quantised checkpoint, or a float one again.

    Before OLDEST_TRANSFORMERS it writes the state dict as it is, which `load_` reads.
    """
    version = import_module("transformers").__version__
    if tuple(map(int, version.split(".")[:2])) >= OLDEST_TRANSFORMERS:
        # That package is built on this one, and needs transformers, so it is imported only here.
        import_module("onedpy.transformers.quantizer").adapt(model, is_quantised=is_quantised)


def ties_of_parameters(model: nn.Module, ties: Any) -> Any:
    """Those of a model's pairs of tied patterns that match a parameter on both sides."""
    if not isinstance(ties, Mapping):
        return ties
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    found = {p for p in (*ties, *ties.values()) if any(re.match(p, name) for name in names)}
    return {target: source for target, source in ties.items() if {target, source} <= found}


def with_current_names(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the state dict, with the renaming and splitting of `save_pretrained` undone.

    `save_pretrained` writes a model in the layout of its original checkpoint. For example, it
    writes Mixtral's experts one by one.
    """
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    # Quantised experts and embeddings hold layers that the float modules have no children for.
    layers = (key.removesuffix(".format") for key in state_dict if key.endswith(".format"))
    paths |= {layer for layer in layers if layer.rpartition(".")[0] in paths}
    unknown = [key for key in state_dict if key.rpartition(".")[0] not in paths]
    tensors = dict(state_dict)
    if not (unknown and is_pretrained(model)):
        return tensors
    loader = import_module("transformers.core_model_loading")
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loader.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loader.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    merges: dict[str, Any] = {}
    for key in sorted(unknown, key=loader.dot_natural_key):
        name, pattern = loader.rename_source_key(key, renamings, converters)
        if pattern is not None:
            if name not in merges:
                merges[name] = copy.deepcopy(by_pattern[pattern])
            merges[name].add_tensor(name, key, pattern, tensors.pop(key))
        elif name not in tensors:
            tensors[name] = tensors.pop(key)
    for name, merge in merges.items():
        try:
            merged = merge.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise od.InvalidArgument(f"{name} cannot be put together: {error}") from error
        tensors |= {key: t[0] if isinstance(t, list) else t for key, t in merged.items()}
    return tensors
