"""Views: the same bytes under other dims, for an operand or for every operand of a problem.

A view is described for the tensor that the operands broadcast against, so an operand that does not
vary along some dims goes on not varying along what they become.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME, Axis, ceil_div
from onedpy.memory.reshape import reshape_axes
from onedpy.primitives.operand import Operand, mapped
from onedpy.primitives.problem import Problem

View: TypeAlias = Callable[[Operand], Operand]
P = TypeVar("P", bound=Problem)


class NoView(Exception):
    """An operand's layout or groups do not allow a view: its elements would have to move."""


@dataclass(frozen=True)
class _Dim:
    extent: int = 1
    padded: int = 1
    axis: Axis = Axis(0)  # noqa: RUF009
    group: int = 1


def merge(order: Sequence[int], dims: Sequence[int]) -> View:
    """Join some neighbouring dims of a tensor of `dims`. `order` lists them, outermost first."""
    first, end = min(order), max(order) + 1

    def view(operand: Operand) -> Operand:
        old = _dims(operand)
        parts = [old[d] for d in reversed(order) if dims[d] != 1]
        if any(old[d].padded != 1 for d in order if dims[d] == 1):
            raise NoView
        joined = _joined(parts) if any(part.padded != 1 for part in parts) else _Dim()
        return _with_dims(operand, [*old[:first], joined, *old[end:]])

    return view


def split(axis: int, outer: int, inner: int) -> View:
    """Turn one dim into two, of these extents."""

    def view(operand: Operand) -> Operand:
        old = _dims(operand)
        dim, halves = old[axis], [_Dim(), _Dim()]
        if outer == 1 or inner == 1:
            halves[outer == 1] = dim
        elif dim.padded != 1:
            if dim.group != 1 or dim.padded != outer * inner:
                raise NoView
            try:
                axes, _ = reshape_axes([dim.extent], [dim.padded], [dim.axis], [outer, inner])
            except InvalidArgument:
                raise NoView from None
            halves = [_Dim(n, n, each) for n, each in zip((outer, inner), axes, strict=True)]
        return _with_dims(operand, [*old[:axis], *halves, *old[axis + 1 :]])

    return view


def cut(axis: int, start: int, extent: int, whole: int) -> View:
    """Keep `extent` of a dim's `whole` indices, from `start` on. The last part has the padding."""

    def view(operand: Operand) -> Operand:
        dims = _dims(operand)
        dim = dims[axis]
        if dim.extent == 1:
            return operand
        if start % (dim.group * dim.axis.block):
            raise NoView
        first, count = start // dim.group, ceil_div(extent, dim.group)
        padded = dim.padded - first if start + extent == whole else count
        dims[axis] = replace(dim, extent=count, padded=padded)
        return _with_dims(operand, dims, dim.axis.offset(first))

    return view


def with_flat_images(problem: P) -> P:
    """The problem with one spatial dim, if its layouts allow, since kernels like long runs."""
    dims = problem.dst.desc.dims
    if len(dims) > 3 and not problem.is_runtime and not problem.dst.desc.is_empty:
        with contextlib.suppress(NoView):
            return mapped(problem, merge(range(2, len(dims)), dims))
    return problem


def _joined(parts: Sequence[_Dim]) -> _Dim:
    """Some dims, innermost first, as one. Only the innermost may have blocks."""
    inner, *others = parts
    if not others:
        return inner
    stride = inner.axis.stride * (inner.extent // inner.axis.block)
    if inner.extent % inner.axis.block or any(part.axis.stride == RUNTIME for part in parts):
        raise NoView
    if any(part.group != 1 or part.extent == 1 or part.padded != part.extent for part in parts):
        raise NoView
    for part in others:
        if part.axis != Axis(stride):
            raise NoView
        stride *= part.extent
    extent = math.prod(part.extent for part in parts)
    return _Dim(extent, extent, inner.axis)


def _dims(operand: Operand) -> list[_Dim]:
    desc = operand.desc
    if desc.is_any:
        raise NoView
    groups = map(operand.group, range(desc.rank))
    return list(map(_Dim, desc.dims, desc.padded_dims, desc.axes, groups))


def _with_dims(operand: Operand, dims: Sequence[_Dim], shift: int = 0) -> Operand:
    desc = MemoryDesc.from_axes(
        [dim.extent for dim in dims],
        operand.dtype,
        [dim.axis for dim in dims],
        offset=operand.desc.offset + shift,
        padded_dims=[dim.padded for dim in dims],
    )
    return Operand(operand.name, desc, operand.groups and tuple(dim.group for dim in dims))
