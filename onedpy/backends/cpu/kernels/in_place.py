"""A few rows times unpacked weights, read where they lie and in the order in which they lie.

Such a product takes as long as reading the weights, so packing them first would add to it in full.
Both kernels multiply in f32, over all of K, and write a stripe's sums as [panel][row][column].
"""

from __future__ import annotations

from onedpy.backends.cpu.kernels.microkernel import Microkernel
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.tensor import LANES, Tail, Tensor, row_index
from onedpy.jit.code import CACHE_LINE, F32, I64, POINTER, Code, Index, Value, vector

BY_ROWS_HEIGHT = 16  # With more rows than these, packing the weights pays for itself.
BY_COLUMNS_HEIGHT = 4
ROWS_TOGETHER = 8  # The most rows of weights that are read side by side.
COLUMNS_TOGETHER = 4
_PARAMETERS = I64, I64, I64, I64, POINTER, POINTER, POINTER
_VECTOR = vector(F32, LANES)


def _src_at(src: Value, microkernel: Microkernel, row: Index, k: Value) -> Value:
    block, capacity = microkernel.block_steps, src.code.field("row_capacity")
    return src.at(((k // block * capacity + row) * block + k % block) * WORD)


def _sums_at(sums: Value, row: Index, column: Value) -> Value:
    line = column // PANEL * sums.code.field("row_capacity") + row
    return sums.at(line * PANEL_BYTES + column % PANEL * WORD)


def emit_by_rows(microkernel: Microkernel, weights: Tensor) -> Code:
    """For contiguous rows of weights. It adds in the microkernel's order, a block at a time."""
    isa = microkernel.isa
    code = Code(isa, _PARAMETERS)
    first_row, rows, first_column, columns, src, sums, partial = code.arguments
    batch = row_index(code, first_row, len(weights.dims))[:-1]
    length, zeros = code.field("K"), code.constant(0, F32, LANES)
    depth = min(ROWS_TOGETHER, isa.registers // 2 * isa.lanes // LANES)
    pitch = weights.pitch(code, len(batch))

    def add(k: Value, depth: int) -> None:
        lines = [weights.pinned(code, [*batch, k + i, 0]) for i in range(depth)]
        a = _src_at(src, microkernel, 0, k)

        def add_vector(column: Value, count: Index) -> None:
            index, operands = [*batch, k, first_column + column], []
            for line in lines:
                line.address(code, line.offset(code, index)).at(ROWS_TOGETHER * pitch).prefetch(2)
                operands.append(line.load(code, index, count))
            for row in code.loop(0, rows):
                place, words = (
                    _sums_at(partial, row, column),
                    a.at(row * (microkernel.block_steps * WORD)),
                )
                total = place.load(_VECTOR)
                for i, operand in enumerate(operands):
                    total = code.multiply_add(words.at(i * WORD).load(F32), operand, total)
                place.store(total)

        for column in code.loop(0, columns & -LANES, LANES):
            add_vector(column, LANES)
        with code.when(columns % LANES > 0):
            add_vector(columns & -LANES, Tail.of(columns))

    size = (columns + (PANEL - 1)) // PANEL * code.field("row_capacity") * PANEL_BYTES
    for start in code.loop(0, length, microkernel.block_steps):
        stop = code.min(start + microkernel.block_steps, length)
        for offset in code.loop(0, size, CACHE_LINE):
            partial.at(offset).store(zeros)
        for k in code.loop(start, stop & -depth, depth):
            add(k, depth)
        for k in code.loop(stop & -depth, stop):
            add(k, 1)
        for offset in code.loop(0, size, CACHE_LINE):
            total, part = (buffer.at(offset).load(_VECTOR) for buffer in (sums, partial))
            sums.at(offset).store(code.where(start > 0, total + part, part))
    return code


def emit_by_columns(microkernel: Microkernel, weights: Tensor) -> Code:
    """For contiguous columns of weights. Each lane sums a part of K, which changes the order."""
    code = Code(microkernel.isa, _PARAMETERS)
    first_row, rows, first_column, columns, src, sums, _ = code.arguments
    batch, length = row_index(code, first_row, len(weights.dims))[:-1], code.field("K")
    ahead = COLUMNS_TOGETHER * weights.pitch(code, len(batch) + 1)
    whole = length & -LANES
    ranges: list[tuple[Index, Value, Index]] = [(0, whole, LANES), (whole, length, Tail.of(length))]
    for column in code.loop(0, columns, COLUMNS_TOGETHER):
        numbers = (code.min(column + i, columns - 1) for i in range(COLUMNS_TOGETHER))
        lines = [weights.pinned(code, [*batch, 0, first_column + n]) for n in numbers]
        for row in code.loop(0, rows):
            totals = [code.constant(0, F32, LANES)] * COLUMNS_TOGETHER
            for begin, end, count in ranges:
                for k in code.loop(begin, end, LANES, totals):
                    a, index = _src_at(src, microkernel, row, k).load(_VECTOR), [*batch, k, column]
                    for i, line in enumerate(lines):
                        line.address(code, line.offset(code, index)).at(ahead).prefetch(2)
                        totals[i] = code.multiply_add(a, line.load(code, index, count), totals[i])
            for i, total in enumerate(totals):
                _sums_at(sums, row, column).at(i * WORD).store(total.reduce(Value.__add__))
    return code
