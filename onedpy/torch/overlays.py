"""Gives the modules around quantised layers a faster `forward` that computes the same.

A module keeps its identity, members and hooks. Its class becomes a subclass of the same name, which
adds that `forward`, and it gets its own class back once it has no quantised layers.
"""

from __future__ import annotations

import functools
from abc import ABCMeta
from typing import Any, TypeAlias

from torch import fx, nn
from torch.nn.utils import parametrize

from onedpy.torch import floats, rewriting, router, siblings
from onedpy.torch.experts import QuantizedExperts
from onedpy.torch.grafts import Graft
from onedpy.torch.linear import QuantizedLinear
from onedpy.torch.pretrained import is_pretrained

Overlay: TypeAlias = frozenset[str] | router.Formula
"""The names of a module's quantised layers, or the formula of a router."""

CLASS_HOOKS = ("__init_subclass__", "__reduce__", "__reduce_ex__")
"""A class that defines one of these could tell that it has a subclass."""


def update(model: nn.Module) -> None:
    """Give each of a model's modules the overlay that suits it now, or none."""
    routers = {
        child
        for module in model.modules()
        if any(isinstance(child, QuantizedExperts) for child in module.children())
        for child in module.children()
    }
    for module in filter(_may_change_class, model.modules()):
        members = module._modules.items()
        layers = frozenset(name for name, child in members if isinstance(child, QuantizedLinear))
        overlay = layers or (router.formula_of(module) if module in routers else None)
        plain: Any = floats.class_of(module)
        if (wanted := _overlaid(plain, overlay) if overlay else plain) is not type(module):
            module.__class__ = wanted


def _may_change_class(module: nn.Module) -> bool:
    kind = floats.class_of(module)
    own_bases = (base for base in kind.__mro__ if base not in nn.Module.__mro__)
    return not (
        isinstance(module, Graft | QuantizedLinear | fx.GraphModule)
        or is_pretrained(module)  # transformers looks such a class up in its tables.
        or parametrize.is_parametrized(module)
        or type(kind) not in (type, ABCMeta)
        or any(name in vars(base) for base in own_bases for name in CLASS_HOOKS)
    )


@functools.cache
def _overlaid(plain: Any, overlay: Overlay) -> type[nn.Module]:
    original = plain.forward
    faster: Any
    if isinstance(overlay, router.Formula):
        faster = overlay.forward(original)
    elif not (faster := rewriting.rewritten(original, overlay)):
        return plain  # type: ignore[no-any-return]

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A library may patch the plain class at any time.
        return (faster if plain.forward is original else plain.forward)(self, *args, **kwargs)

    def reduce(self: Any, protocol: object) -> tuple[Any, ...]:
        """Pickle cannot find a generated class by its name."""
        return _allocate, (plain, overlay), self.__getstate__()

    members = {
        "forward": forward,
        rewriting.PROJECT: staticmethod(siblings.project),
        rewriting.GATED: staticmethod(siblings.gated),
        "_plain_class": plain,
        "__reduce_ex__": reduce,
        **{name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    return type(plain)(plain.__name__, (plain,), members)  # type: ignore[no-any-return]


def _allocate(plain: Any, overlay: Overlay) -> nn.Module:
    return object.__new__(_overlaid(plain, overlay))
