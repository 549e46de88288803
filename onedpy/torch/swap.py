"""Swapping a model's float layers for quantised ones, and back."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from torch import nn
from tqdm.auto import tqdm

import onedpy as od
from onedpy.torch import floats, kinds, references, surgery, weight
from onedpy.torch.fusion import PROJECTIONS, check_gated
from onedpy.torch.linear import GatedMLP, QuantizedLinear
from onedpy.torch.parallel import ParallelExperts
from onedpy.torch.recipe import Recipe, refuse_nothing
from onedpy.torch.report import summary
from onedpy.torch.selection import module_names, quantised_sites, tie_of

Model = TypeVar("Model", bound=nn.Module)
Classes: TypeAlias = type[nn.Module] | tuple[type[nn.Module], ...]


def quantize_(
    model: Model,
    scheme: str,
    *,
    filter: Callable[[str, Any], bool] | None = None,
    group_size: int | None = None,
    embeddings: bool = False,
    fuse: Classes = (),
    progress: bool = True,
) -> Model:
    """Replace a model's linear layers and experts by quantised ones, in place, and return it.

    It takes each nn.Linear, Conv1D of transformers, and subclass that computes the same, and
    transformers' fused experts. Weights are rounded to nearest on their own devices, with no
    calibration. The modules keep their hooks. Layers that provably read the same input, such as
    q, k and v, then run together.

    Args:
        model: A module that holds layers. For one layer, use `QuantizedLinear.from_float`.
        scheme: One of SCHEMES, which `help(onedpy.torch)` describes.
        filter: `filter(name, layer)` says whether to quantise a layer. By default all are, except
            the output head, tied weights, routers and adapters. For fused experts, `layer` is an
            nn.Linear with the first expert's up projection.
        group_size: How many inputs share a scale, where the scheme leaves that open.
        embeddings: Whether to quantise the input embeddings too. A head that is tied to one is
            quantised with it, and the two share one copy.
        fuse: For gated MLPs that are not recognised by their source: a class, or a tuple of them,
            whose modules become GatedMLPs. Each module is first run, and must compute
            down_proj(silu(gate_proj(x)) × up_proj(x)).
        progress: Whether to show a bar, and the headline of `summary`, on stderr.

    Raises:
        InvalidArgument: There is nothing to quantise, a module cannot be fused, or a layer's
            weights are not finite, are sharded or are offloaded. Nothing has been replaced.

    >>> import torch
    >>> from onedpy.torch import quantize_
    >>> model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU())
    >>> quantize_(model, "w8a8", progress=False)[0]
    QuantizedLinear(in_features=32, out_features=16, bias=True, scheme='w8a8')
    """
    surgery.check_model(model, "for one layer use QuantizedLinear.from_float")
    recipe = Recipe(scheme, group_size, filter, embeddings)
    chosen, left = recipe.choose(model)
    mlps = fusable(model, fuse)
    for name, *_ in chosen:
        with surgery.errors_prefixed(name):
            recipe.check(model.get_submodule(name))
    if not chosen and not any(_has_quantised_gate(model, name) for name, *_ in mlps):
        refuse_nothing(left)

    bar = tqdm(chosen, desc=f"Quantising to {scheme}", unit="layer", disable=not progress)
    with references.following(model):
        recipe.apply(model, bar)
        fuse_all(model, mlps)
    surgery.adapt_owners(model)
    if progress:
        print(summary(model).headline, file=sys.stderr)
    return model


def dequantize_(model: Model) -> Model:
    """Give each quantised module and fused MLP its float class back, in place; return the model.

    The weights are the rounded ones, in the type that the model has now. Activations are no longer
    quantised, and a head is tied to an embedding only if the two were quantised together.

    Raises InvalidArgument, before anything is replaced, if a layer is split between ranks, sharded
    or offloaded, or if `model` is a single layer: read that one's `.weight` instead.
    """
    if not isinstance(model, nn.Module) or kinds.is_quantised(model):
        raise od.InvalidArgument(
            f"model must be a module that holds layers, not a {type(model).__name__}; "
            f"for one layer read its .weight"
        )
    chosen = quantised_sites(model)
    for name, *_ in chosen:
        with surgery.errors_prefixed(name):
            check_not_parallel(model.get_submodule(name))
            surgery.check_unmanaged(model, name)
    default_dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    ties = {name: tie_of(model, name) for name, *_ in chosen}
    owners: dict[object, nn.Module] = {}
    with references.following(model):
        for names in chosen:
            module, weights = model.get_submodule(names[0]), {}
            for part, layer in kinds.of(module).layers(module).items():
                dtype = layer._float_type or (default_dtype if layer.bias is None else None)
                weights[part] = weight.matrix(layer, dtype)
            kinds.uninstall(model, names, weights)
            module = model.get_submodule(names[0])
            if (owner := owners.setdefault(ties[names[0]], module)) is not module:
                module.weight = owner.weight
        for names in module_names(
            model, lambda module: isinstance(module, GatedMLP) and module is not model
        ):
            mlp: Any = model.get_submodule(names[0])
            if mlp._float_class:
                surgery.replace(model, names, surgery.blank(mlp._float_class))
    surgery.adapt_owners(model)
    return model


def check_not_parallel(layer: nn.Module) -> None:
    """Raise for a module such as a RowParallelLinear, which a plain one cannot replace."""
    is_subclass = isinstance(layer, QuantizedLinear) and type(layer) is not QuantizedLinear
    if is_subclass or isinstance(layer, ParallelExperts):
        raise od.InvalidArgument(f"a {type(layer).__name__} cannot be replaced by a plain layer")


def fusable(model: nn.Module, fuse: Classes) -> list[list[str]]:
    """The names of the modules of the classes in `fuse`. Raises unless each is a gated MLP."""
    if not all(isinstance(kind, type) for kind in (fuse if isinstance(fuse, tuple) else [fuse])):
        raise od.InvalidArgument(f"fuse must be a class or a tuple of classes, not {fuse!r}")
    mlps = module_names(model, lambda module: isinstance(module, fuse) and module is not model)
    for name, *_ in mlps:
        with surgery.errors_prefixed(name):
            check_gated(model.get_submodule(name))
    if isinstance(model, fuse):
        raise od.InvalidArgument(
            "fuse names the model's own class, which cannot be replaced in place: make a GatedMLP"
        )
    if fuse and not mlps and not any(isinstance(module, GatedMLP) for module in model.modules()):
        warnings.warn(f"nothing is fused: the model has no module of {fuse!r}", stacklevel=3)
    return mlps


def fuse_all(model: nn.Module, mlps: list[list[str]]) -> None:
    for names in mlps:
        if _has_quantised_gate(model, names[0]):
            mlp = model.get_submodule(names[0])
            fused = GatedMLP(*map(mlp.get_submodule, PROJECTIONS))
            fused._float_class = floats.class_of(mlp)
            surgery.replace(model, names, fused)


def _has_quantised_gate(model: nn.Module, name: str) -> bool:
    return isinstance(model.get_submodule(name).gate_proj, QuantizedLinear)
