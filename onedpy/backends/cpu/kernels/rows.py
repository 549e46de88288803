"""The routines of a matmul that work row by row: packing src, correcting sums, and the epilogue.

Rows are numbered through all the batch dims, so a block may span batches that share their weights.
"""

from __future__ import annotations

from dataclasses import dataclass

from onedpy.backends.cpu.kernels import formats, pieces
from onedpy.backends.cpu.kernels.microkernel import Microkernel
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.tensor import (
    LANES,
    READ_AHEAD,
    Tensor,
    apply,
    row_index,
    tail_mask,
)
from onedpy.jit.code import (
    F32,
    F64,
    I32,
    I64,
    POINTER,
    Code,
    Type,
    Value,
    integer,
    vector,
)
from onedpy.jit.isa import Isa
from onedpy.primitives.epilogue import Stage
from onedpy.primitives.operand import Quantized
from onedpy.primitives.problem import Arithmetic

TOTALS_PITCH = PANEL * 8  # The bytes in a row of totals, which may be f64.
FOLD_AHEAD = 4  # How many segments ahead the weights' scales and zero points are prefetched.


@dataclass(frozen=True)
class RowRecords:
    """What is written for each row and piece, where the kernels scale their own sums."""

    pieces: pieces.Pieces
    src_scales: Tensor | None
    weights_shift: int

    def write(self, records: Value, row: Value, index: list[Value], total: Value) -> None:
        """Write a row's record for the piece that begins at `index`, and sums to `total`."""
        record = self.pieces.rows(records, index[-1]).at(row * pieces.ROW_BYTES)
        record.at(pieces.START).store(total * -self.weights_shift)
        record.at(pieces.NEGATED_SUM).store((-total).to(F32))
        if self.src_scales:
            record.at(pieces.SRC_SCALE).store(self.src_scales.load_one(row.code, index))


@dataclass(frozen=True)
class SrcPacking:
    microkernel: Microkernel
    src: Tensor
    # Integers have no dequantisation here, since their sums are scaled.
    dequantization: tuple[Stage, ...]
    steps_per_word: int  # The steps in a word of weights. src is interleaved to match their order.
    has_row_sums: bool
    # Whether a row of ones follows the last row. Its products are the weights' column sums, which
    # compensate for src's zero points.
    has_row_of_ones: bool
    records: RowRecords | None


def interleaving(steps_per_word: int, k_per_step: int, lanes: int = LANES) -> list[int]:
    """The order in which the steps of decoded weights take a vector's elements of K."""
    return [
        word + step + i * steps_per_word
        for word in range(0, lanes, steps_per_word * k_per_step)
        for step in range(steps_per_word)
        for i in range(k_per_step)
    ]


def emit_pack(packing: SrcPacking) -> Code:
    """Convert rows of src to the microkernel's type, as [block of K][row][step], padded with 0."""
    microkernel, src, records = packing.microkernel, packing.src, packing.records
    code = Code(microkernel.isa, (I64, I64, POINTER, POINTER))
    first_row, rows, out, row_sums = code.arguments  # Records take the place of row sums.
    k_per_step, length = microkernel.k_per_step, code.field("K")
    block, order = microkernel.block_length, interleaving(packing.steps_per_word, k_per_step)

    def store(plane: Value, row: Value, k: Value, value: Value, end: Value) -> Value:
        def without_tail() -> Value:
            return code.where(tail_mask(code, end - k), value, 0)

        kept = code.branch(end - k >= LANES, lambda: value, without_tail)
        line = (k // block * code.field("row_capacity") + row) * block + k % block
        stored = (
            kept.to(integer(32 // k_per_step)).shuffle(order) if microkernel.is_integer else kept
        )
        plane.at(line * (WORD // k_per_step)).store(stored)
        return kept

    def pack(plane: Value, row: Value, leading: list[Value], begin: Value, end: Value) -> Value:
        """Pack a range of a row, with zeros around it in its vectors, and return its sum."""
        total = [code.constant(0, microkernel.element, LANES)]
        for k in code.loop(begin & -LANES, end, LANES, total):
            index, count = [*leading, k], length - k
            src.prefetch(code, [*leading, k + READ_AHEAD])
            value = src.load(code, index, count, microkernel.element)
            if records and records.pieces.planes > 1:
                value = code.where(tail_mask(code, begin - k), 0, value)
            total[0] += store(
                plane, row, k, apply(packing.dequantization, value, index, count), end
            )
        return total[0].reduce(Value.__add__)

    for row in code.loop(0, rows):
        leading = row_index(code, first_row + row, len(src.dims))
        if records:
            for begin, end in records.pieces.within(code, 0, length, []):
                total = pack(out.at(records.pieces.plane(begin)), row, leading, begin, end)
                records.write(row_sums, row, [*leading, begin], total)
        elif packing.has_row_sums:
            segment, cursor = code.field("segment"), [row_sums.at(row * WORD)]
            for begin in code.loop(0, length, segment, cursor):
                cursor[0].store(pack(out, row, leading, begin, code.min(begin + segment, length)))
                cursor[0] = cursor[0].at(code.field("row_capacity") * WORD)
        else:
            pack(out, row, leading, code.index(0), length)
    if packing.has_row_of_ones:
        for k in code.loop(0, length, LANES):
            store(out, rows, k, code.constant(1, I32, LANES), length)
    return code


@dataclass(frozen=True)
class Folding:
    """How the integer sums of one segment of K are compensated, scaled and added to the totals.

    The sums are of the stored values, and no scale or zero point changes within a segment. This
    serves exact results and src's zero points. Other groups are scaled within the kernels.
    """

    isa: Isa
    rank: int
    src_zero_points: Tensor | None
    src_scales: Tensor | None
    weights_zero_points: Tensor | None
    weights_scales: Tensor | None
    weights_shift: int
    is_wide: bool  # Whether a corrected sum may overflow 32 bits, and so is kept exact in f64.

    @property
    def has_row_sums(self) -> bool:
        return bool(self.weights_zero_points or self.weights_shift)

    @property
    def total(self) -> Type:
        return F32 if self.src_scales or self.weights_scales else F64 if self.is_wide else I32


def emit_fold(folding: Folding) -> Code:
    """Correct a segment's sums for the zero points, scale them, and add them to the totals."""
    code = Code(folding.isa, (*[I64] * 6, *[POINTER] * 4))
    first_row, rows, first_column, columns, k, length, *buffers = code.arguments
    sums, row_sums, column_sums, totals = buffers
    exact = F64 if folding.is_wide else I32
    batch = row_index(code, first_row, folding.rank)[:-1]

    def load_sums(line: Value, column: Value) -> Value:
        return line.at(column * WORD).load(vector(I32, LANES)).to(exact)

    def accumulate(total: Value, value: Value) -> None:
        total.store(code.branch(k > 0, lambda: total.load(value.type) + value, lambda: value))

    for column in code.loop(0, columns, LANES):
        place, count = [*batch, k, first_column + column], columns - column
        zero = code.constant(folding.weights_shift, exact, LANES)
        if folding.weights_zero_points:
            zero += folding.weights_zero_points.load(code, place, count, exact)
        scale = folding.weights_scales.load(code, place, count) if folding.weights_scales else 1.0
        for tensor in filter(None, (folding.weights_zero_points, folding.weights_scales)):
            tensor.prefetch(code, [*batch, k + FOLD_AHEAD * length, first_column + column])
        centred = load_sums(column_sums, column) - zero * length.to(exact)
        for row in code.loop(0, rows):
            index = [*row_index(code, first_row + row, folding.rank), k]
            value = load_sums(sums.at(row * PANEL_BYTES), column)
            if folding.has_row_sums:
                value -= zero * row_sums.at(row * WORD).load(I32).to(exact)
            if folding.src_zero_points:
                value -= centred * folding.src_zero_points.load_one(code, index, exact)
            if folding.total == F32:
                value = value.to(F32) * scale
            if folding.src_scales:
                value *= folding.src_scales.load_one(code, index)
            accumulate(totals.at(row * TOTALS_PITCH + column * (value.bits // 8)), value)
    return code


@dataclass(frozen=True)
class EpilogueKernel:
    isa: Isa
    source: Type  # The type of the sums or totals that it reads.
    pitch: int
    element: Type  # The type that the stages compute in.
    stages: tuple[Stage, ...]
    dst: Tensor


def epilogue_element(source: Type, dst: Quantized, arithmetic: Arithmetic) -> Type:
    """The type that the stages compute in, after sums or totals of the type `source`."""
    if arithmetic is not Arithmetic.INTEGER:
        return F32
    return I64 if dst.zero_points and source != F64 else source


def emit_epilogue(kernel: EpilogueKernel) -> Code:
    """Apply the epilogue to a block of sums that is still in the cache, and store it in dst."""
    code = Code(kernel.isa, (I64, I64, I64, I64, POINTER))
    first_row, rows, first_column, columns, sums = code.arguments
    dst, width = kernel.dst, 8 if kernel.source == F64 else WORD
    for row in code.loop(0, rows):
        leading = row_index(code, first_row + row, len(dst.dims))
        for column in code.loop(0, columns, LANES):
            index, count = [*leading, first_column + column], columns - column
            dst.prefetch(code, [*leading, first_column + column + PANEL])
            value = sums.at(row * kernel.pitch + column * width)
            value = value.load(vector(kernel.source, LANES)).to(kernel.element)
            value = apply(kernel.stages, value, index, count)
            dst.store_bits(code, index, count, formats.encode(value, dst.dtype))
    return code
