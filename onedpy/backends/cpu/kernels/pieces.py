"""Scales and zero points that change along K.

A *piece* is a range of K within which none of them changes. Before a block of weights is
multiplied, each of its pieces is staged: its bounds, and the panel's zero points and scales as f32.
The kernels walk those records, and so serve every type, layout and size of group.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor, row_index
from onedpy.jit.code import CACHE_LINE, F32, I32, I64, POINTER, Code, Index, Value, vector
from onedpy.jit.isa import Isa
from onedpy.memory.layout import ceil_div

LONGEST = 256  # A sum of so many products of 255 × 255 is exact in f32.

# These are the offsets in a piece's record. A cache line that holds their count precedes them all.
ZERO_POINTS, SCALES = 0, PANEL_BYTES
BEGIN, END, PLANE, ROWS = range(2 * PANEL_BYTES, 2 * PANEL_BYTES + 32, 8)
PIECE_BYTES = 2 * PANEL_BYTES + CACHE_LINE
# These are the offsets in the record that integer arithmetic keeps for each row of src in a piece.
START, NEGATED_SUM, SRC_SCALE = range(0, 3 * WORD, WORD)
ROW_BYTES = 3 * WORD


@dataclass(frozen=True)
class Pieces:
    """How K is cut: at each multiple of `group`, and of LONGEST."""

    group: int
    is_integer: bool

    @property
    def planes(self) -> int:
        """The copies of packed src.

        An integer step multiplies several elements of K at once, so a piece is widened to whole
        vectors, in which src is zero outside the piece. Where neighbours then overlap, even groups
        are packed in one copy and odd groups in another.
        """
        return 2 if self.is_integer and self.group % LANES else 1

    def within(
        self, code: Code, start: Index, stop: Value, carry: list[Value]
    ) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the bounds of the pieces in a range of K."""
        state = [code.index(start), *carry]
        for _ in code.repeat(state, lambda: state[0] < stop):
            begin, *carry[:] = state
            ends = ((begin // size + 1) * size for size in (self.group, LONGEST))
            end = code.min(code.min(*ends), stop)
            yield begin, end
            state[:] = end, *carry
        carry[:] = state[1:]

    def most(self, length: int) -> int:
        """A bound on the pieces in `length` elements, and on the numbers that `rows` gives them."""
        return ceil_div(length, self.group) + ceil_div(length, LONGEST)

    def staged_bytes(self, length: int) -> int:
        return CACHE_LINE + self.most(length) * PIECE_BYTES

    def rows(self, records: Value, begin: Value) -> Value:
        """The first row's record for a piece."""
        number = begin // self.group + begin // LONGEST
        return records.at(number * records.code.field("row_capacity") * ROW_BYTES)

    def plane(self, begin: Value) -> Index:
        """The offset of a piece's copy of packed src."""
        return begin // self.group % 2 * begin.code.field("plane_bytes") if self.planes > 1 else 0


def emit_stage(
    isa: Isa, pieces: Pieces, k_per_step: int, zero_points: Tensor | None, scales: Tensor | None
) -> Code:
    """Write the records of a block's pieces. Their bounds are steps from the start of the block."""
    code = Code(isa, (I64, I64, I64, I64, I64, POINTER, POINTER))
    row, start, length, first_column, columns, row_records, out = code.arguments
    tensors = {part: t for part, t in ((ZERO_POINTS, zero_points), (SCALES, scales)) if t}
    batches = {part: row_index(code, row, len(t.dims))[:-1] for part, t in tensors.items()}
    unit, count = LANES if pieces.is_integer else 1, [code.index(0)]
    for begin, end in pieces.within(code, start, code.min(start + length, code.field("K")), count):
        record = out.at(CACHE_LINE + count[0] * PIECE_BYTES)
        end = code.where(end == code.field("K"), start + length, end)  # It takes the padding too.
        record.at(BEGIN).store(((begin - start) & -unit) // k_per_step)
        record.at(END).store(((end - start + (unit - 1)) & -unit) // k_per_step)
        record.at(PLANE).store(code.index(pieces.plane(begin)))
        if pieces.is_integer:
            record.at(ROWS).store(pieces.rows(row_records, begin))
        for part, tensor in tensors.items():
            line = tensor.pinned(code, [*batches[part], begin, 0])
            for place in code.loop(0, PANEL, LANES):
                column = code.min(place, (columns - 1) & -LANES)
                index = [*batches[part], begin, first_column + column]
                record.at(part + place * WORD).store(line.load(code, index, columns - column))
                tensor.prefetch(code, [*batches[part], begin + length, index[-1]])
        count[0] += 1
    out.store(count[0])
    return code


@dataclass(frozen=True)
class Piece:
    """A staged record."""

    record: Value

    @property
    def steps(self) -> tuple[Value, Value]:
        return self.record.at(BEGIN).load(I64), self.record.at(END).load(I64)

    @property
    def plane(self) -> Value:
        return self.record.at(PLANE).load(I64)

    def by_column(self, part: int, column: Value, vectors: int, lanes: int) -> list[Value]:
        first = self.record.at(part + column * WORD)
        return [first.at(v * lanes * WORD).load(vector(F32, lanes)) for v in range(vectors)]

    def by_row(self, part: int, row: Index) -> Value:
        place = self.record.at(ROWS).load(POINTER).at(row * ROW_BYTES).at(part)
        return place.load(I32 if part == START else F32)


def staged(records: Value, carry: list[Value] | None = None) -> Iterator[Piece]:
    """Emit a loop over the pieces that `emit_stage` wrote."""
    for offset in records.code.loop(0, records.load(I64) * PIECE_BYTES, PIECE_BYTES, carry):
        yield Piece(records.at(CACHE_LINE + offset))


@dataclass(frozen=True)
class Scaling:
    """How a register tile of one piece's sums is scaled and added to the f32 sums.

    At least one of the two tensors has scales. With float arithmetic, zero points and src's scales
    have been applied before.
    """

    has_scales: bool
    has_src_scales: bool = False
    has_zero_points: bool = False

    def settle(
        self, piece: Piece, row: Value, column: Value, tile: list[Value], vectors: int, sums: Value
    ) -> None:
        code, lanes = row.code, row.code.isa.lanes
        zero_points, scales = (
            piece.by_column(part, column, vectors, lanes) for part in (ZERO_POINTS, SCALES)
        )
        for i in range(len(tile) // vectors):
            negated_sum, src_scale = (piece.by_row(p, row + i) for p in (NEGATED_SUM, SRC_SCALE))
            for v in range(vectors):
                value = tile[i * vectors + v].to(F32)
                if self.has_zero_points:
                    value = code.multiply_add(zero_points[v], negated_sum, value)
                if self.has_scales and self.has_src_scales:
                    value *= scales[v]
                place = sums.at(i * PANEL_BYTES + v * lanes * WORD)
                factor = src_scale if self.has_src_scales else scales[v]
                place.store(code.multiply_add(value, factor, place.load(value.type)))
