"""Checks of the single values that users give."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import MAX_RANK

MAX_DIM = 2**31 - 1
"""The limit on a matmul's M, N, K and batch dims, and on what a convolution has in their place."""


def one_of(what: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"{what} {value!r} is not one of {', '.join(choices)}")
    return next(choice for choice in choices if choice == value)


def integer(what: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InvalidArgument(f"{what} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def real(what: str, value: object, least: float = -DataType.f32.max) -> float:
    """A number that kernels can hold in f32."""
    if not isinstance(value, numbers.Real) or not least <= float(value) <= DataType.f32.max:
        raise InvalidArgument(
            f"{what} must be a finite number from {least:g} to {DataType.f32.max:g}, not {value!r}"
        )
    return float(value)


def flag(what: str, value: object) -> bool:
    if not isinstance(value, Hashable) or value not in (False, True):
        raise InvalidArgument(f"{what} must be True or False, not {value!r}")
    return bool(value)


def checked_mask(mask: object) -> int:
    return integer("mask", mask, 0, 2**MAX_RANK - 1)


def checked_desc(what: str, desc: object) -> MemoryDesc:
    if not isinstance(desc, MemoryDesc):
        raise InvalidArgument(f"{what} must be a MemoryDesc, not {desc!r}")
    return desc


def equal_dims(dims: Mapping[str, tuple[int, ...]], first: str, *others: str) -> None:
    """Raise unless those of the other tensors that exist have the first one's dims."""
    for name in others:
        if dims.get(name, dims[first]) != dims[first]:
            raise InvalidArgument(
                f"{first} {dims[first]} and {name} {dims[name]} must have equal dims"
            )


def check_factors(operation: str, tensors: Mapping[str, MemoryDesc], accumulation: str) -> None:
    """Raise unless "src" and "weights" can be multiplied, and then added in this mode."""
    for name in ("src", "weights"):
        dtype = tensors[name].dtype
        if dtype in (DataType.s32, DataType.e8m0):
            raise InvalidArgument(
                f"{name} is {dtype}: a {operation} takes floats, and integers of 8 or 4 bits"
            )
        if accumulation == "s32" and not dtype.is_integer:
            raise InvalidArgument(f"s32 accumulation needs integers; {name} is {dtype}")


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether NumPy would broadcast a shape to another, and leave that one as it is."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(extent in (full, 1) for extent, full in pairs)


def broadcast_exactly(first: Sequence[int], second: Sequence[int], result: Sequence[int]) -> bool:
    """Whether two shapes of the result's rank broadcast to exactly `result`."""
    dims = zip(first, second, result, strict=True)
    return all(a in (c, 1) and b in (c, 1) and c in (a, b) for a, b, c in dims)
