"""The skeleton of every row kernel: blocks of rows, and the passes over a block.

A *block* is some neighbouring rows, few enough to stay in the cache from one pass to the next. A
kernel says what a pass does to one vector. Whether that vector is a piece of one row, or one
element of each of LANES rows, is up to the layout, and a kernel need not know it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.boxes import box_origin
from onedpy.backends.cpu.kernels.tensor import LANES, Access, Tail, Tensor, moved, tail_mask
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import F32, I64, TASK_PARAMETERS, Bookmark, Code, Index, Type, Value, vector
from onedpy.jit.isa import Isa
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import Stage

MAX_BLOCK_ROWS = 1024
SEGMENT = 4096  # A line is summed in segments of this length, so that its total does not drift.
SHORTEST_RUN = 64  # Rows abreast are summed in runs of at least this length, for the same reason.
ACCUMULATORS = 4  # So many registers hide the latency of a fold's additions.


class Walk(NamedTuple):
    """The order in which a kernel visits its elements."""

    isa: Isa
    order: tuple[int, ...]  # Every axis, outermost first.
    axes: tuple[int, ...]  # The axes that a row runs along, outermost first.
    across: int  # The axis along which the rows of a block follow one another.
    along: int  # The axis of the vectors: the last of `axes`, or else `across`.
    is_nontemporal: bool = False  # Whether stores bypass the caches.


@dataclass(frozen=True)
class Line:
    """`length` elements along the vectors' axis, from the index `first` on."""

    walk: Walk
    first: Sequence[Index]
    length: Value
    row: Index = 0  # The number, within its block, of the row that it is a part of.

    @property
    def code(self) -> Code:
        return self.length.code

    def part(self, start: Index, length: Index) -> Line:
        """A part that ends with this line at the latest."""
        first = moved(self.first, self.walk.along, start)
        return replace(self, first=first, length=self.code.min(length, self.length - start))

    def in_row(self, row: Index) -> Line:
        """The same columns of another row of a matrix, or of a stack of matrices."""
        along = self.walk.along
        return replace(self, first=[*self.first[: along - 1], row, *self.first[along:]])

    def places(self) -> Iterator[Place]:
        """The loop's body is emitted twice: for the whole vectors, and for the tail."""
        code, whole = self.code, self.length & -LANES
        start = code.bookmark()
        for i in code.loop(0, whole, LANES):
            yield Place(self, start, i, LANES)
        with code.when(whole < self.length):
            yield Place(self, code.bookmark(), whole, Tail.of(self.length))

    def total(self, term: Term, monoid: Monoid) -> Value:
        """The total of a short line, or of terms that are not rounded."""
        return self._fold(term, monoid).reduce(monoid.combine)

    def added_to(self, total: Value, term: Term, monoid: Monoid) -> Value:
        """Join the terms to a vector of totals, in an order that only the length decides."""
        carry = [total]
        for start in self.code.loop(0, self.length, SEGMENT, carry):
            carry[0] = monoid.combine(self.part(start, SEGMENT)._fold(term, monoid), carry[0])
        return carry[0]

    def _fold(self, term: Term, monoid: Monoid) -> Value:
        code, identity = self.code, monoid.identity
        totals = [identity.splat(LANES)] * (ACCUMULATORS * code.isa.lanes // LANES)
        stride, start = len(totals) * LANES, code.bookmark()
        unrolled, whole = self.length & -stride, self.length & -LANES
        for i in code.loop(0, unrolled, stride, totals):
            terms = [term(Place(self, start, i + j, LANES)) for j in range(0, stride, LANES)]
            totals[:] = map(monoid.add, terms, totals)
        total = [reduce(monoid.combine, totals)]
        for i in code.loop(unrolled, whole, LANES, total) if stride > LANES else ():
            total[0] = monoid.add(term(Place(self, start, i, LANES)), total[0])

        def with_tail() -> Value:
            at = Place(self, start, whole, Tail.of(self.length))
            return monoid.add(code.where(tail_mask(code, at.count), term(at), identity), total[0])

        return code.branch(whole == self.length, lambda: total[0], with_tail)


@dataclass(frozen=True)
class Place:
    """Where a vector is. Its methods take the parts of a problem from `Fields.without_sizes`."""

    line: Line
    before: Bookmark  # What is the same for the whole line is computed there.
    step: Index  # The elements of the line that come before it.
    count: Index  # The lanes from here on hold nothing.

    @property
    def code(self) -> Code:
        return self.line.code

    @property
    def index(self) -> list[Index]:
        return moved(self.line.first, self.line.walk.along, self.step)

    def on(self, line: Line) -> Place:
        """The same place on another line, which is known before this one's loop."""
        return replace(self, line=line)

    def load(self, tensor: Any, element: Type = F32) -> Value:
        code, pinned = self.code, self._pinned(tensor)
        if pinned.access is Access.UNIFORM and pinned.dims[pinned.along].group == 1:
            with code.hoisted(self.before):
                return pinned.load(code, self.line.first, LANES, element)
        return pinned.load(code, self.index, self.count, element)

    def load_bits(self, tensor: Any) -> Value:
        return self._pinned(tensor).load_bits(self.code, self.index, self.count)

    def dequantize(self, tensor: Any, element: Type = F32) -> Value:
        return self.apply(epilogue.dequantization(tensor), self.load(tensor.data, element))

    def apply(self, stages: Iterable[Stage], x: Value) -> Value:
        load = partial(self.load, element=x.element)
        result: Value = epilogue.apply(stages, VectorMath(self.code), x, load)
        return result

    def store(self, tensor: Any, x: Value) -> None:
        self.store_bits(tensor, formats.encode(x, tensor.dtype))

    def store_bits(self, tensor: Any, raw: Value) -> None:
        bypass = self.line.walk.is_nontemporal
        self._pinned(tensor).store_bits(self.code, self.index, self.count, raw, bypass)

    def prefetch(self, tensor: Any, axis: int = 0, distance: Index = 0) -> None:
        """Prefetch this vector, or the one that lies some way on along an axis."""
        with self.code.hoisted(self.before):
            there = self.on(replace(self.line, first=moved(self.line.first, axis, distance)))
        if tensor.access is Access.CONTIGUOUS:
            there._pinned(tensor).prefetch(self.code, there.index, level=1)

    def _pinned(self, tensor: Tensor) -> Tensor:
        with self.code.hoisted(self.before):
            return tensor.pinned(self.code, self.line.first)


Term: TypeAlias = Callable[[Place], Value]


class Monoid(NamedTuple):
    """How a fold joins two totals, and the scalar that is the total of no terms."""

    combine: Callable[[Value, Value], Value]
    identity: Value
    accumulate: Callable[[Value, Value], Value] | None = None  # It joins a term, if that differs.

    @staticmethod
    def sum(code: Code) -> Monoid:
        return Monoid(Value.__add__, code.constant(0, F32))

    @staticmethod
    def sum_of_squares(code: Code) -> Monoid:
        return Monoid.sum(code)._replace(accumulate=lambda x, total: code.multiply_add(x, x, total))

    def add(self, term: Value, total: Value) -> Value:
        """The total goes second, where x86's `maxps` keeps it if either is NaN."""
        return (self.accumulate or self.combine)(term, total)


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


class Block(ABC):
    """`rows` rows from the index `origin` on, with `lengths[d]` elements along their axis d."""

    def __init__(
        self, walk: Walk, origin: Sequence[Index], rows: Value, lengths: Sequence[Value]
    ) -> None:
        self.code, self.walk = rows.code, walk
        self.origin, self.rows, self.lengths = origin, rows, lengths

    @abstractmethod
    def lines(self) -> Iterator[Line]:
        """A pass over the block, a line at a time."""

    @abstractmethod
    def fold(self, term: Term, monoid: Monoid) -> PerRow:
        """A pass that finds each row's total."""

    @abstractmethod
    def read(self, numbers: PerRow, at: Place) -> Value:
        """The number of each lane's row."""

    @abstractmethod
    def line_number(self, line: Line) -> Index:
        """A line's number within a block of whole rows that have one axis."""

    def slot(self, memory: Value, at: Place) -> Value:
        """The address of a vector in a dense f32 copy of such a block."""
        along = self.walk.along
        with self.code.hoisted(at.before):
            width = self.rows if along == self.walk.across else self.lengths[along]
            first = at.line.first[along] - self.origin[along]
            pitch = (width + (LANES - 1)) & -LANES
            start = memory.at((self.line_number(at.line) * pitch + first) * 4)
        return start.at(at.step * 4)

    @property
    def abreast(self) -> Line:
        """The first element of each row."""
        return Line(self.walk._replace(along=self.walk.across), self.origin, self.rows)

    def prefetch_next(self, tensor: Any, at: Place) -> None:
        """Prefetch the next block's vector, so that memory is busy in a pass over the cache."""
        at.prefetch(tensor, self.walk.across, self.rows)

    def prefetch_output(self, tensor: Any, at: Place) -> None:
        """Prefetch the vector that a later pass will write."""
        if not self.walk.is_nontemporal:
            at.prefetch(tensor)

    def update(self, numbers: PerRow, function: Callable[..., Value], *others: PerRow) -> PerRow:
        """Replace each row's number by a function of it, and of that row's `others`."""
        for row in self.code.loop(0, self.rows, LANES):
            numbers.store(row, function(*(each.load(row) for each in (numbers, *others))))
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
        for row in self.code.loop(0, self.rows):
            yield from self._lines_of(row)

    def fold(self, term: Term, monoid: Monoid) -> PerRow:
        totals = PerRow(self.code, monoid.identity.type)
        for row in self.code.loop(0, self.rows):
            total = [monoid.identity.splat(LANES)]
            for line in self._lines_of(row, total):
                total[0] = line.added_to(total[0], term, monoid)
            totals.store(row, total[0].reduce(monoid.combine))
        return totals

    def read(self, numbers: PerRow, at: Place) -> Value:
        with self.code.hoisted(at.before):
            return numbers.load(at.line.row, 0).splat(LANES)

    def line_number(self, line: Line) -> Index:
        return line.row

    def _lines_of(self, row: Value, carry: list[Value] | None = None) -> Iterator[Line]:
        *outer, along = self.walk.axes
        for index in self._indices(moved(self.origin, self.walk.across, row), outer, carry):
            yield Line(self.walk, index, self.lengths[along], row)


class Abreast(Block):
    """A vector has one element of each of LANES rows."""

    def lines(self, carry: list[Value] | None = None) -> Iterator[Line]:
        for index in self._indices(self.origin, self.walk.axes, carry):
            yield Line(self.walk, index, self.rows)

    def fold(self, term: Term, monoid: Monoid) -> PerRow:
        """A row of n terms is summed in runs of √n, so that its total does not drift."""
        code, identity = self.code, monoid.identity.splat(LANES)
        totals, recent = (
            self.update(PerRow(code, identity.element), lambda _: identity) for _ in range(2)
        )

        def flush() -> None:
            for row in code.loop(0, self.rows, LANES):
                totals.store(row, monoid.combine(recent.load(row), totals.load(row)))
                recent.store(row, identity)

        length = reduce(Value.__mul__, (self.lengths[d] for d in self.walk.axes))
        run = code.max(code.lanewise("sqrt", length.to(F32)).to(I64), SHORTEST_RUN)
        pending = [code.index(0)]
        for line in self.lines(pending):
            with code.when(pending[0] == run):
                flush()
            pending[0] = code.where(pending[0] == run, 1, pending[0] + 1)
            for at in line.places():
                recent.store(at.step, monoid.add(term(at), recent.load(at.step)))
        flush()
        return totals

    def read(self, numbers: PerRow, at: Place) -> Value:
        return numbers.load(at.step)

    def line_number(self, line: Line) -> Index:
        return line.first[self.walk.axes[0]]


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
    if walk.is_nontemporal:
        code.builder.fence("seq_cst")
    return code
