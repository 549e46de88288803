"""The skeleton of every row kernel: blocks of rows, and the passes over a block.

A *block* is some neighbouring rows, few enough to stay in the cache from one pass to the next. A
kernel says what a pass does to one vector. Whether that vector is a piece of one row, or one
element of each of LANES rows, is up to the layout, and only this file knows it.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.boxes import box_origin
from onedpy.backends.cpu.kernels.tensor import LANES, apply, moved, tail_mask
from onedpy.jit.code import F32, TASK_PARAMETERS, Code, Index, Type, Value, vector
from onedpy.jit.isa import Isa
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import Stage

MAX_BLOCK_ROWS = 1024
ACCUMULATORS = 4  # So many registers hide the latency of a fold's additions.


class Walk(NamedTuple):
    """The order in which a kernel visits its elements."""

    isa: Isa
    order: tuple[int, ...]  # Every axis, outermost first.
    axes: tuple[int, ...]  # The axes that a row runs along, outermost first.
    across: int  # The axis along which the rows of a block follow one another.
    along: int  # The axis of the vectors: the last of `axes`, or else `across`.


@dataclass(frozen=True)
class Place:
    """Where a vector is. Its methods take the parts of a problem from `Fields.without_sizes`."""

    code: Code
    index: Sequence[Index]
    count: Index  # The lanes from here on hold nothing.
    row: Index = 0  # The number, within the block, of the first lane's row.
    step: Index = 0  # The number of elements before it in that row, with whole vectors for tails.

    def load(self, tensor: Any, element: Type = F32) -> Value:
        loaded: Value = tensor.load(self.code, self.index, self.count, element)
        return loaded

    def load_bits(self, tensor: Any) -> Value:
        raw: Value = tensor.load_bits(self.code, self.index, self.count)
        return raw

    def dequantize(self, tensor: Any, element: Type = F32) -> Value:
        return self.apply(epilogue.dequantization(tensor), self.load(tensor.data, element))

    def apply(self, stages: Iterable[Stage], x: Value) -> Value:
        return apply(stages, x, self.index, self.count)

    def store(self, tensor: Any, x: Value) -> None:
        self.store_bits(tensor, formats.encode(x, tensor.dtype))

    def store_bits(self, tensor: Any, raw: Value) -> None:
        is_nontemporal = self.code.field("is_nontemporal") != 0
        tensor.store_bits(self.code, self.index, self.count, raw, is_nontemporal)

    def with_coordinate(self, axis: int, coordinate: Index) -> Place:
        index = list(self.index)
        index[axis] = coordinate
        return Place(self.code, index, self.count, self.row, self.step)


Term: TypeAlias = Callable[[Place], Value]


class Monoid(NamedTuple):
    """How a fold joins two totals, and the scalar that is the total of no terms."""

    combine: Callable[[Value, Value], Value]
    identity: Value

    @staticmethod
    def sum(code: Code) -> Monoid:
        return Monoid(Value.__add__, code.constant(0, F32))


class PerRow:
    """A number for each row of a block."""

    def __init__(self, code: Code, element: Type) -> None:
        self.element, self.width = element, code.constant(0, element).bits // 8
        self.memory = code.stack(MAX_BLOCK_ROWS * self.width)

    def load(self, row: Index, lanes: int = LANES) -> Value:
        kind = vector(self.element, lanes) if lanes else self.element
        return self.memory.at(row * self.width).load(kind)

    def store(self, row: Index, value: Value) -> None:
        self.memory.at(row * self.width).store(value)


@dataclass(frozen=True)
class Line:
    """A run of elements along the axis of the vectors."""

    first: Place
    along: int
    length: Index

    def part(self, start: Index, length: Index) -> Line:
        """The part that starts at a multiple of LANES, and ends with this line at the latest."""
        rest = self.first.code.min(length, self.length - start)
        return Line(self.place(start, rest), self.along, rest)

    def place(self, distance: Index, count: Index) -> Place:
        at = self.first
        return Place(
            at.code, moved(at.index, self.along, distance), count, at.row, at.step + distance
        )

    def places(self) -> Iterator[Place]:
        """The loop's body is emitted twice: for the whole vectors, and for the tail."""
        code = self.first.code
        whole = code.index(self.length) & -LANES
        for i in code.loop(0, whole, LANES):
            yield self.place(i, LANES)
        with code.when(whole < self.length):
            yield self.place(whole, self.length - whole)

    def fold(self, term: Term, monoid: Monoid) -> Value:
        """A vector whose lanes add up to the line's total, in an order that the length decides."""
        code, (combine, identity) = self.first.code, monoid
        totals = [identity.splat(LANES)] * (ACCUMULATORS * code.isa.lanes // LANES)
        stride = len(totals) * LANES
        unrolled = code.index(self.length) & -stride
        for i in code.loop(0, unrolled, stride, totals):
            terms = [term(self.place(i + j, LANES)) for j in range(0, stride, LANES)]
            totals[:] = map(combine, totals, terms)
        total = [reduce(combine, totals)]
        for i in code.loop(unrolled, self.length, LANES, total):
            at = self.place(i, self.length - i)
            total[0] = combine(total[0], code.where(tail_mask(code, at.count), term(at), identity))
        return total[0]

    def total(self, term: Term, monoid: Monoid) -> Value:
        return self.fold(term, monoid).reduce(monoid.combine)


class Block(ABC):
    """`rows` rows from the index `origin` on, with `lengths[d]` elements along their axis d."""

    def __init__(
        self, walk: Walk, origin: Sequence[Index], rows: Value, lengths: Sequence[Value]
    ) -> None:
        self.code, self.walk = rows.code, walk
        self.origin, self.rows, self.lengths = origin, rows, lengths

    @abstractmethod
    def places(self) -> Iterator[Place]:
        """A pass over every vector."""

    @abstractmethod
    def fold(self, term: Term, monoid: Monoid) -> PerRow:
        """A pass that finds each row's total."""

    @abstractmethod
    def read(self, numbers: PerRow, at: Place) -> Value:
        """The number of each lane's row."""

    @abstractmethod
    def slot(self, at: Place) -> Index:
        """The place of a vector in a dense copy of the block, in elements."""

    def row_vectors(self) -> Iterator[Place]:
        """A pass over the rows themselves, a lane for each."""
        for row in self.code.loop(0, self.rows, LANES):
            yield Place(self.code, moved(self.origin, self.walk.across, row), self.rows - row, row)

    def update(self, numbers: PerRow, function: Callable[[Value], Value]) -> PerRow:
        for at in self.row_vectors():
            numbers.store(at.row, function(numbers.load(at.row)))
        return numbers

    def _indices(
        self, index: Sequence[Index], axes: Sequence[int], carry: list[Value] | None = None
    ) -> Iterator[Sequence[Index]]:
        """A nest of loops along some of a row's axes."""
        if not axes:
            yield index
            return
        for i in self.code.loop(0, self.lengths[axes[0]], carry=carry):
            yield from self._indices(moved(index, axes[0], i), axes[1:], carry)


class Lengthwise(Block):
    """A vector is a piece of one row."""

    def lines(self) -> Iterator[Line]:
        """A pass over the lines. A row of one axis is one line."""
        for row in self.code.loop(0, self.rows):
            yield from self._lines_of(row)

    def places(self) -> Iterator[Place]:
        return itertools.chain.from_iterable(line.places() for line in self.lines())

    def fold(self, term: Term, monoid: Monoid) -> PerRow:
        totals, is_one_line = PerRow(self.code, monoid.identity.type), len(self.walk.axes) == 1
        for row in self.code.loop(0, self.rows):
            total = [monoid.identity.splat(LANES)]
            for line in self._lines_of(row, total):
                own = line.fold(term, monoid)
                total[0] = own if is_one_line else monoid.combine(total[0], own)
            totals.store(row, total[0].reduce(monoid.combine))
        return totals

    def read(self, numbers: PerRow, at: Place) -> Value:
        return numbers.load(at.row, 0).splat(LANES)

    def slot(self, at: Place) -> Index:
        return at.row * (self.lengths[self.walk.along] + (LANES - 1) & -LANES) + at.step

    def _lines_of(self, row: Value, carry: list[Value] | None = None) -> Iterator[Line]:
        *outer, along = self.walk.axes
        for index in self._indices(moved(self.origin, self.walk.across, row), outer, carry):
            yield Line(Place(self.code, index, LANES, row), along, self.lengths[along])


class Abreast(Block):
    """A vector has one element of each of LANES rows."""

    def places(self) -> Iterator[Place]:
        last = self.walk.axes[-1]
        for index in self._indices(self.origin, self.walk.axes):
            for at in Line(Place(self.code, index, LANES), self.walk.along, self.rows).places():
                yield Place(self.code, at.index, at.count, at.step, index[last] - self.origin[last])

    def fold(self, term: Term, monoid: Monoid) -> PerRow:
        totals = PerRow(self.code, monoid.identity.type)
        self.update(totals, lambda _: monoid.identity.splat(LANES))
        for at in self.places():
            totals.store(at.row, monoid.combine(totals.load(at.row), term(at)))
        return totals

    def read(self, numbers: PerRow, at: Place) -> Value:
        return numbers.load(at.row)

    def slot(self, at: Place) -> Index:
        return at.step * (self.rows + (LANES - 1) & -LANES) + at.row


def emit_rows(walk: Walk, kernel: Callable[..., None], *arguments: object) -> Code:
    """Emit a task that runs `kernel(block, *arguments)` on each block of its box."""
    code = Code(walk.isa, TASK_PARAMETERS)
    origin, block_rows = box_origin(code, walk.order), code.field("block_rows")
    lengths = [
        code.min(code.field(f"box{d}"), code.field(f"extent{d}") - start)
        for d, start in enumerate(origin)
    ]
    kind = Abreast if walk.along == walk.across else Lengthwise
    for first in code.loop(0, lengths[walk.across], block_rows):
        rows = code.min(block_rows, lengths[walk.across] - first)
        kernel(kind(walk, moved(origin, walk.across, first), rows, lengths), *arguments)
    with code.when(code.field("is_nontemporal") != 0):
        code.builder.fence("seq_cst")
    return code
