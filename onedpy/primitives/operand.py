"""The tensors of a lowered problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.scratchpad import Scratchpad

T = TypeVar("T")


@dataclass(frozen=True)
class Operand:
    """A tensor at `addresses[name]`: an argument, or a booking in the scratchpad.

    Against a larger tensor it broadcasts along its dims of 1. Along the others, each of its
    elements applies to `group(axis)` consecutive elements of that tensor.
    """

    name: str
    desc: MemoryDesc
    groups: tuple[int, ...] = ()

    @staticmethod
    def book(scratch: Scratchpad, name: str, desc: MemoryDesc) -> Operand:
        return Operand(scratch.book(name, desc.size), desc)

    @property
    def dims(self) -> tuple[int, ...]:
        return self.desc.dims

    @property
    def dtype(self) -> DataType:
        return self.desc.dtype

    @property
    def has_plain_rows(self) -> bool:
        """Whether it is strided, unpadded, and contiguous along its last dim."""
        strides = self.desc.strides
        if strides is None or self.desc.is_padded:
            return False
        return strides[-1] == 1 or not self.varies(-1)

    @property
    def has_blas_layout(self) -> bool:
        """Whether each of its matrices is row-major or column-major. Batches may be broadcast."""

        def is_row_major(x: Operand) -> bool:
            return x.has_plain_rows and (not x.varies(-2) or x.desc.axes[-2].stride >= x.dims[-1])

        return is_row_major(self) or is_row_major(self.mT)

    @property
    def mT(self) -> Operand:
        """The same bytes, with the last two dims swapped."""
        groups = self.groups and (*self.groups[:-2], self.groups[-1], self.groups[-2])
        return Operand(self.name, self.desc.mT, groups)

    def take(self, sources: Sequence[int | None]) -> Operand:
        """The same bytes, where dim i is `sources[i]`, or a new dim of 1 for None."""
        groups = self.groups and tuple(1 if d is None else self.groups[d] for d in sources)
        return Operand(self.name, self.desc.take(sources), groups)

    def as_matrix(self) -> Operand:
        """A vector as a matrix of one column. A matrix stays as it is."""
        return self if self.desc.rank == 2 else Operand(self.name, self.desc.take([0, None]))

    def group(self, axis: int) -> int:
        return self.groups[axis] if self.groups else 1

    def varies(self, axis: int) -> bool:
        return self.dims[axis] != 1

    def group_extents(self, dims: Sequence[int]) -> list[int]:
        """The extents of the block that one element applies to, in a tensor of these dims."""
        return [self.group(d) if self.varies(d) else n for d, n in enumerate(dims)]


@dataclass(frozen=True)
class Quantized:
    """A tensor whose real values are scales × (data − zero_points)."""

    data: Operand
    scales: Operand | None = None
    zero_points: Operand | None = None
    saturates: bool = False
    """Whether to clamp to the finite range, for a dst whose conversion would overflow."""

    @property
    def desc(self) -> MemoryDesc:
        return self.data.desc

    @property
    def dtype(self) -> DataType:
        return self.data.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(o for o in (self.data, self.scales, self.zero_points) if o)

    @property
    def is_bare(self) -> bool:
        """Whether it has neither scales nor zero points."""
        return not (self.scales or self.zero_points)

    @property
    def is_integer(self) -> bool:
        """Whether its real values are integers."""
        return self.dtype.is_integer and not self.scales

    @property
    def largest_centred(self) -> float:
        """The largest magnitude that the types allow an element, less its zero point."""
        zeros = self.zero_points
        low, high = (zeros.dtype.min, zeros.dtype.max) if zeros else (0, 0)
        return max(self.dtype.max - low, high - self.dtype.min)


def mapped(holder: T, change: Callable[[Operand], Operand]) -> T:
    """An operand, a tensor, a stage, a problem or a tuple of those, with every operand changed."""

    def convert(part: Any) -> Any:
        if isinstance(part, Operand):
            return change(part)
        if type(part) is tuple:
            return tuple(map(convert, part))
        if hasattr(type(part), "operands"):
            return replace(part, **{f.name: convert(getattr(part, f.name)) for f in fields(part)})
        return part

    converted: T = convert(holder)
    return converted


def flipped(holder: Any) -> Any:
    """An operand, a tensor or a stage, with the last two dims of every operand swapped."""
    return mapped(holder, lambda operand: operand.mT)
