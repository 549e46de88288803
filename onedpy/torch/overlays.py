"""Gives the modules around quantised layers a faster `forward` that computes the same.

A module keeps its identity, members and hooks. Its class becomes a subclass of the same name, which
adds that `forward`, and it gets its own class back once it has no quantised layers.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import fx, nn
from torch.nn.utils import parametrize

from onedpy.torch import floats, rewriting, router
from onedpy.torch.experts import QuantizedExperts
from onedpy.torch.grafts import Graft
from onedpy.torch.linear import QuantizedLinear
from onedpy.torch.pretrained import is_pretrained

Overlay: TypeAlias = rewriting.Children | router.Formula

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
    for module in model.modules():
        overlay = _children(module) or (router.formula_of(module) if module in routers else None)
        plain: Any = floats.class_of(module)
        if (overlay or plain is not type(module)) and _may_change_class(module):
            module.__class__ = _overlaid(plain, overlay) if overlay else plain


def _children(module: nn.Module) -> rewriting.Children | None:
    """A layer that has several names counts under its first."""
    layers = [name for name, m in module.named_children() if isinstance(m, QuantizedLinear)]
    if not layers:
        return None
    functions = {name for name, value in vars(module).items() if _is_pytorchs_function(value)}
    return rewriting.Children(frozenset(layers), frozenset({*module._modules, *functions}))


def _is_pytorchs_function(value: object) -> bool:
    return inspect.isroutine(value) and str(getattr(value, "__module__", "")).startswith("torch")


def _may_change_class(module: nn.Module) -> bool:
    kind = floats.class_of(module)
    return not (
        isinstance(module, Graft | QuantizedLinear | fx.GraphModule)
        or is_pretrained(module)  # transformers looks such a class up in its tables.
        or parametrize.is_parametrized(module)
        or _notices_subclass(kind)
    )


def _notices_subclass(kind: type) -> bool:
    """Whether a class has hooks, or methods such as `super(self.__class__, self).train()`."""
    bases = (base for base in kind.__mro__ if base not in nn.Module.__mro__)
    members = [member for base in bases for member in vars(base).items()]
    return (
        type(kind) not in (type, ABCMeta)
        or any(name in CLASS_HOOKS for name, _ in members)
        or any(_passes_own_class_to_super(f) for _, f in members if inspect.isfunction(f))
    )


@functools.cache
def _passes_own_class_to_super(function: Callable[..., object]) -> bool:
    loads = (i for i in dis.get_instructions(function) if i.opname in ("LOAD_GLOBAL", "LOAD_ATTR"))
    pairs = itertools.pairwise(instruction.argval for instruction in loads)
    return not {("super", "__class__"), ("super", "type")}.isdisjoint(pairs)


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

    # torch.compile limits the graphs of each code object, which the classes must not share.
    for function in (forward, faster):
        function.__code__ = function.__code__.replace()  # type: ignore[union-attr]

    def reduce(self: Any, protocol: object) -> tuple[Any, ...]:
        """Pickle cannot find a generated class by its name."""
        return _allocate, (plain, overlay), self.__getstate__()

    members = {
        "forward": forward,
        "_plain_class": plain,
        "__reduce_ex__": reduce,
        **{name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    return type(plain)(plain.__name__, (plain,), members)  # type: ignore[no-any-return]


def _allocate(plain: Any, overlay: Overlay) -> nn.Module:
    return object.__new__(_overlaid(plain, overlay))
