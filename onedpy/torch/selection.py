"""Which of a model's modules stay in float by default, and why."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress

import torch
from torch import Tensor, nn

from onedpy.torch import adapters, floats, kinds
from onedpy.torch.embedding import QuantizedEmbedding

HEADS = {"lm_head", "head", "classifier", "score", "qa_outputs"}
ROUTER = re.compile("router|gating", re.IGNORECASE)


def module_names(model: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> list[list[str]]:
    """For each wanted module, all of its names: a shared one has several."""
    found = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_wanted(module):
            found[id(module)].append(name)
    return list(found.values())


def sites(model: nn.Module) -> list[list[str]]:
    """The names of the modules that are or could be quantised, with the embeddings last.

    An embedding's table is no site of its own.
    """
    embeddings = module_names(model, lambda module: isinstance(module, QuantizedEmbedding))
    tables = {kinds.path(name, "table") for names in embeddings for name in names}
    found = module_names(model, lambda module: kinds.find(module) is not None)
    found = [kept for names in found if (kept := [name for name in names if name not in tables])]
    return sorted(found, key=lambda names: isinstance(model.get_submodule(names[0]), nn.Embedding))


def quantised_sites(model: nn.Module) -> list[list[str]]:
    return [names for names in sites(model) if kinds.is_quantised(model.get_submodule(names[0]))]


def embeddings_first(model: nn.Module, sites: list[list[str]]) -> list[list[str]]:
    return sorted(sites, key=lambda s: not isinstance(model.get_submodule(s[0]), nn.Embedding))


def tie_of(model: nn.Module, name: str) -> Hashable:
    """A key that is equal for the sites that share their weight, be it float or quantised."""
    module = model.get_submodule(name)
    if isinstance(module, QuantizedEmbedding):
        return id(module.table)
    weight = module._parameters.get("weight", module._parameters.get("weight_orig"))
    if weight is None:
        return id(module)
    if weight.is_meta:  # transformers ties a model's weights only after it has loaded them.
        source = getattr(model, "all_tied_weights_keys", {}).get(kinds.path(name, "weight"))
        if source and (owner := source.removesuffix(".weight")) != source:
            return tie_of(model, owner) if owner != name else tie_key(weight)
    return tie_key(weight)


def token_embeddings(model: nn.Module) -> set[Hashable]:
    """The ties of the embeddings that are worth quantising.

    If a model names its input embeddings, the others are small tables of positions and the like.
    """
    named = set()
    for module in model.modules():
        with suppress(AttributeError, NotImplementedError):
            named.add(id(module.get_input_embeddings()))  # type: ignore[operator]
    found = module_names(model, lambda module: isinstance(module, nn.Embedding))
    inputs = [names for names in found if id(model.get_submodule(names[0])) in named]
    return {tie_of(model, name) for name, *_ in inputs or found}


def tie_key(tensor: Tensor) -> Hashable:
    """A key that is equal for tied tensors, even if they are tied by a transpose or `.data`."""
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        return tensor.untyped_storage(), tensor.storage_offset()
    return id(tensor)


def skipped_by_default(model: nn.Module) -> dict[str, str]:
    """Why each layer that stays in float by default does so, by the first of its names."""
    owners, heads = defaultdict(set), set()
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            owners[tie_key(tensor)].add(id(module))
        if callable(find_head := getattr(module, "get_output_embeddings", None)):
            heads.add(id(find_head()))
    for name, *_ in sites(model):
        owners[tie_of(model, name)].add(id(model.get_submodule(name)))

    reasons = {}
    for name, *_ in module_names(model, floats.is_linear):
        if id(model.get_submodule(name)) in heads or name.rpartition(".")[2] in HEADS:
            reasons[name] = "output head"
        elif len(owners[tie_of(model, name)]) > 1:
            reasons[name] = "tied weight"
        elif _is_router(model, name):
            reasons[name] = "router"
        elif _is_adapter(model, name):
            reasons[name] = "adapter"
    return reasons


def _ancestors(model: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """Each module on the way to a layer, with the name of the child that comes next."""
    parts = name.split(".") if name else []
    return [(model.get_submodule(".".join(parts[:i])), part) for i, part in enumerate(parts)]


def _is_router(model: nn.Module, name: str) -> bool:
    """Whether a layer is an MoE router, or the child of one.

    Routers stay in float, since a rounding error would send a token to other experts.
    """
    for owner, child in _ancestors(model, name)[-2:]:
        module = owner.get_submodule(child)
        if any("expert" in member for member in floats.members(module)):
            continue
        if ROUTER.search(child) or type(module).__name__.endswith(("Router", "Gating")):
            return True
        if child.endswith("gate") and any("expert" in member for member in floats.members(owner)):
            return True
    return False


def _is_adapter(model: nn.Module, name: str) -> bool:
    """Whether a layer is part of a peft adapter, or one that an adapter replaces with a copy.

    Adapters are small, and may still be trained. The next adapter needs a float layer to copy.
    """
    return any(
        child in (*owner.adapter_layer_names, "original_module")  # type: ignore[misc]
        for owner, child in _ancestors(model, name)
        if adapters.is_wrapper(owner)
    )
