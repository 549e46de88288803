"""How the axes of a layout regroup under new dims."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.memory.layout import Axis, Factor, merged


class _Dim(NamedTuple):
    extent: int
    padded: int
    axis: Axis


def reshape_axes(
    dims: Sequence[int], padded: Sequence[int], axes: Sequence[Axis], new_dims: Sequence[int]
) -> tuple[list[Axis], list[int]]:
    """The axes and padded dims that keep every element in place. No dim may be 0."""
    old = deque(dim for dim in map(_Dim, dims, padded, axes) if dim.padded > 1)
    new = deque(new_dims)
    result: list[_Dim] = []
    while new:
        if old and old[0].extent == new[0]:
            result.append(old.popleft())
            new.popleft()
        elif new[0] == 1:
            result.append(_Dim(new.popleft(), 1, Axis(1)))
        else:
            run, extents = [old.popleft()], [new.popleft()]
            while (have := math.prod(dim.extent for dim in run)) != math.prod(extents):
                if have < math.prod(extents):
                    run.append(old.popleft())
                else:
                    extents.append(new.popleft())
            regrouped = _regroup(run, extents)
            if regrouped is None:
                raise _refusal(dims, new_dims)
            result += regrouped
    if old:
        raise _refusal(dims, new_dims)
    return [dim.axis for dim in result], [dim.padded for dim in result]


def _refusal(dims: Sequence[int], new_dims: Sequence[int]) -> InvalidArgument:
    return InvalidArgument(
        f"reshape from {tuple(dims)} to {tuple(new_dims)} would move elements: it can split dims "
        "that have no padding, and merge dense, unblocked neighbours. Reorder to row-major first"
    )


def _regroup(run: list[_Dim], extents: list[int]) -> list[_Dim] | None:
    """Redistribute the digits of some dims over `extents`, which have the same product."""
    if any(dim.padded != dim.extent for dim in run):
        return None
    digits = deque(merged(f for dim in reversed(run) for f in dim.axis.factors(dim.extent)))
    if len(run) > 1 and (len(digits) > 1 or any(dim.axis.blocks for dim in run)):
        return None
    result = []
    for extent in reversed(extents):
        blocks, rest = [], extent
        while rest > digits[0].size:
            if rest % digits[0].size:
                return None
            rest //= digits[0].size
            blocks.append(digits.popleft())
        size, stride = digits.popleft()
        if size % rest:
            return None
        if size > rest or not digits:
            digits.appendleft(Factor(size // rest, stride * rest))
        result.append(_Dim(extent, extent, Axis(stride, tuple(blocks))))
    return result[::-1]
