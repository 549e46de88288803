"""A matmul's task: one block of rows times a stripe of panels, from src to dst.

A thread packs its rows once, over all of K, and keeps them while it moves from stripe to stripe.
A stripe is one panel if the weights are packed or have contiguous columns.
"""

from __future__ import annotations

from dataclasses import dataclass

from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.rows import TOTALS_PITCH
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor, row_index
from onedpy.backends.cpu.kernels.weights import GEMV_ROWS, Decoder
from onedpy.jit.code import CACHE_LINE, I32, I64, POINTER, TASK_PARAMETERS, Code, Value

# The buffers in a thread's scratch. "row_range" holds the first row and the row count of the block
# that is packed in "src".
BUFFERS = ("row_range", "src", "row_sums", "gathered", "pieces", "expanded", "sums", "totals")


@dataclass(frozen=True)
class Task:
    decoder: Decoder
    # The weights if they are prepacked, or None if they must be gathered.
    packed: Tensor | None
    offsets: Tensor | None
    has_row_of_ones: bool
    folds: bool
    scales_sums: bool  # Whether the kernels scale the sums of each piece.
    in_place_rows: int  # With at most this many rows, unpacked weights are not gathered.


def emit_task(task: Task) -> Code:
    """Emit the routine that the pool runs for each task.

    It walks K in blocks that fit the L1 cache. If it folds, a *segment* is a range of K over which
    integer sums share their scales and zero points. The sums restart with each segment, and are
    folded into the totals at its end.
    """
    decoder = task.decoder
    code = Code(decoder.microkernel.isa, TASK_PARAMETERS)
    number, thread, previous = code.arguments
    field, call = code.field, code.call_routine
    scratch = field("scratch", POINTER).at(thread * field("thread_bytes"))
    scratch = scratch.at(-scratch.number % CACHE_LINE)
    row_range, src, row_sums, gathered, pieces, expanded, all_sums, all_totals = (
        scratch.at(field(f"{name}_at")) for name in BUFFERS
    )

    block, stripe = number // field("stripes"), number % field("stripes")
    with code.when((previous < 0) | (previous // field("stripes") != block)):
        found = _expert_rows(code, task.offsets, block) if task.offsets else _rows(code, block)
        row_range.store(found[0])
        row_range.at(8).store(found[1])
        with code.when(found[1] > 0):
            call("pack", *found, src, row_sums)
    row, rows = row_range.load(I64), row_range.at(8).load(I64)
    first_column = stripe * field("stripe_columns")
    stripe_columns = code.min(field("N") - first_column, field("stripe_columns"))
    height = rows + int(task.has_row_of_ones)

    k_per_step = decoder.microkernel.k_per_step
    block_length = decoder.microkernel.block_length
    k_bytes = PANEL * decoder.dtype.bits // 8  # The bytes of a panel for each element of K.
    src_bytes = WORD // k_per_step  # The same for a packed row of src.
    padded, segment = (field("K") + (LANES - 1)) & -LANES, field("segment")

    panels = (stripe_columns + (PANEL - 1)) // PANEL

    def parts_of(panel: Value) -> tuple[Value, Value, Value, Value]:
        """A panel's first column, its column count, its sums and its totals."""
        column, lines = first_column + panel * PANEL, panel * field("row_capacity")
        buffers = all_sums.at(lines * PANEL_BYTES), all_totals.at(lines * TOTALS_PITCH)
        return column, code.min(field("N") - column, PANEL), *buffers

    def multiply_panel(panel: Value, weights: Value, first: Value, stop: Value) -> None:
        """Multiply a range of K, for which a panel's packed weights start at `weights`."""
        column, columns, sums, totals = parts_of(panel)

        def multiply(k: Value, length: Value, a: Value, packed: Value) -> None:
            sizes = height, columns, length // k_per_step
            is_first = (k % segment == 0).to(I64, signed=False)

            def in_tiles() -> None:
                if not decoder.is_identity:
                    call("expand", packed, pieces, expanded, *sizes[1:])
                b = packed if decoder.is_identity else expanded
                ahead = packed.at(block_length * k_bytes), length * k_bytes
                call("microkernel", a, b, sums, *sizes, is_first, *ahead, pieces)

            code.branch(
                height > GEMV_ROWS,
                in_tiles,
                lambda: call("gemv", a, packed, pieces, sums, *sizes, is_first),
            )

        def fold(k: Value, length: Value) -> None:
            ordinal, end = k // segment, code.min(k + length, field("K"))
            begin = ordinal * segment
            with code.when((end == begin + segment) | (end == field("K"))):
                segment_row_sums = row_sums.at(ordinal * field("row_capacity") * WORD)
                place = row, rows, column, columns, begin, end - begin
                call("fold", *place, sums, segment_row_sums, totals)

        if task.scales_sums:
            for offset in code.loop(0, code.where(first == 0, rows * PANEL_BYTES, 0), CACHE_LINE):
                sums.at(offset).store(code.constant(0, I32, CACHE_LINE // WORD))
        for start in code.loop(first, stop, block_length):
            length = code.min(stop - start, block_length)
            if decoder.has_parameters or task.scales_sums:
                call("stage", row, start, length, column, columns, row_sums, pieces)
            a = src.at(start * field("row_capacity") * src_bytes)
            for skip in code.loop(0, length, segment):
                k, part = start + skip, code.min(length - skip, segment)
                multiply(k, part, a.at(skip * src_bytes), weights.at((k - first) * k_bytes))
                if task.folds:
                    fold(k, part)

    def gather_and_multiply() -> None:
        for start in code.loop(0, padded, field("slab_length")):
            stop = code.min(start + field("slab_length"), padded)
            call("gather", row, start, stop - start, first_column, stripe_columns, gathered)
            for panel in code.loop(0, panels):
                multiply_panel(panel, gathered.at(panel * field("gathered_pitch")), start, stop)

    def multiply_in_place() -> None:
        # Nothing is gathered on this path, so that buffer holds the sums of the current block of K.
        call("in_place", row, rows, first_column, stripe_columns, src, all_sums, gathered)

    with code.when(rows > 0):
        if packed := task.packed:
            index = [*row_index(code, row, len(packed.dims))[:-1], code.index(0), first_column]
            weights = packed.address(code, packed.offset(code, index))
            multiply_panel(code.index(0), weights, code.index(0), padded)
        elif task.in_place_rows:
            is_low = field("row_capacity") <= task.in_place_rows
            code.branch(is_low, multiply_in_place, gather_and_multiply)
        else:
            gather_and_multiply()
        for panel in code.loop(0, panels):
            column, columns, sums, totals = parts_of(panel)
            call("epilogue", row, rows, column, columns, totals if task.folds else sums)
    return code


def _rows(code: Code, block: Value) -> tuple[Value, Value]:
    """A block's first row and row count. A *run* is the rows that share one matrix of weights."""
    size, run, per_run = (code.field(name) for name in ("block_rows", "run_rows", "run_blocks"))
    start = block % per_run * size
    return block // per_run * run + start, code.min(run - start, size)


def _expert_rows(code: Code, offsets: Tensor, block: Value) -> tuple[Value, Value]:
    """A block's first row and row count, where blocks are numbered expert by expert.

    The number of blocks is an upper bound, so the last ones may have no rows.
    """
    size, total = code.field("block_rows"), code.field("run_rows")
    carry = [code.index(0), block, code.index(0), code.index(0)]
    for expert in code.loop(0, code.field("extent0"), carry=carry):
        begin, to_skip, row, rows = carry
        end = code.clamp(offsets.load_one(code, [expert], I32).to(I64), begin, total)
        start = begin + to_skip * size
        is_here = (to_skip >= 0) & (start < end)
        row = code.where(is_here, expert * total + start, row)
        rows = code.where(is_here, code.min(end - start, size), rows)
        carry[:] = end, to_skip - (end - begin + size - 1) // size, row, rows
    return carry[2], carry[3]
