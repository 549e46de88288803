"""A matmul's task: one block of rows times a stripe of panels, from src to dst.

A thread packs its rows once, over all of K, and keeps them while it moves from stripe to stripe.
A stripe is one panel if the weights are packed or have contiguous columns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.rows import TOTALS_PITCH
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor, row_index
from onedpy.backends.cpu.kernels.weights import GEMV_ROWS, Decoder
from onedpy.jit.code import CACHE_LINE, I32, I64, POINTER, TASK_PARAMETERS, Code, Value

FOLD_ROWS = 16  # The totals of so many rows stay in the L1 cache for the epilogue.


class Folds(Enum):
    """When a task folds its integer sums into totals."""

    NEVER = auto()
    BY_SEGMENT = auto()
    AT_THE_END = auto()  # K is a single segment, so the totals need not be kept.


@dataclass(frozen=True)
class Task:
    decoder: Decoder
    # The weights if they are prepacked, or None if they must be gathered.
    packed: Tensor | None
    offsets: Tensor | None
    has_row_of_ones: bool
    folds: Folds
    scales_sums: bool  # Whether the kernels scale the sums of each piece.
    in_place_rows: int  # With at most this many rows, unpacked weights are not gathered.


class Panel(NamedTuple):
    """One of a stripe's panels, with its place in dst and in the thread's buffers."""

    number: Value
    column: Value
    columns: Value
    sums: Value
    totals: Value


class Product(NamedTuple):
    """What one call of a kernel multiplies: the block's rows by a panel, within a block of K."""

    panel: Panel
    k: Value
    length: Value
    src: Value
    weights: Value
    is_first: Value  # It is 1 where the sums start again, and otherwise 0.


def emit_task(task: Task) -> Code:
    """Emit the routine that the pool runs for each task."""
    return TaskWriter(task).emit()


def thread_scratch(thread: Value) -> Value:
    """The start of a thread's buffers, which is that of a cache line."""
    field = thread.code.field
    scratch = field("scratch", POINTER).at(thread * field("thread_bytes"))
    return scratch.at(-scratch.number % CACHE_LINE)


class TaskWriter:
    """Emits a task, which walks K in blocks that fit the L1 cache.

    If it folds, a *segment* is a range of K over which integer sums share their scales and zero
    points. The sums restart with each segment, and are folded into the totals at its end.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.microkernel = task, task.decoder.microkernel
        self.code = code = Code(self.microkernel.isa, TASK_PARAMETERS)
        number, thread, previous = code.arguments
        field = code.field
        self.scratch = thread_scratch(thread)
        row_range, self.src, self.row_sums, self.gathered, self.pieces = map(
            self.buffer, ("row_range", "src", "row_sums", "gathered", "pieces")
        )

        block, stripe = number // field("stripes"), number % field("stripes")
        self.is_new_block = (previous < 0) | (previous // field("stripes") != block)
        with code.when(self.is_new_block):
            found = _expert_rows(code, task.offsets, block) if task.offsets else _rows(code, block)
            row_range.store(found[0])
            row_range.at(8).store(found[1])
        # They are kept in the scratch, since finding an expert's rows takes a loop.
        self.row, self.rows = row_range.load(I64), row_range.at(8).load(I64)
        self.height = self.rows + int(task.has_row_of_ones)
        self.first_column = stripe * field("stripe_columns")
        self.stripe_columns = code.min(field("N") - self.first_column, field("stripe_columns"))
        self.panels = (self.stripe_columns + (PANEL - 1)) // PANEL
        self.padded_k = (field("K") + (LANES - 1)) & -LANES
        self.k_bytes = PANEL * task.decoder.dtype.bits // 8  # A panel has so many for each k.

    def buffer(self, name: str) -> Value:
        """One of the buffers that `TaskGrid.lay_out_buffers` places in a thread's scratch."""
        return self.scratch.at(self.code.field(f"{name}_at"))

    def emit(self) -> Code:
        code = self.code
        with code.when(self.rows > 0):
            self.multiply_stripe()
            for panel in map(self.panel, code.loop(0, self.panels)):
                self._finish(panel)
        return code

    def _finish(self, panel: Panel) -> None:
        """Take a panel's complete sums through the epilogue."""
        code, folds, columns = self.code, self.task.folds, (panel.column, panel.columns)
        if folds is not Folds.AT_THE_END:
            source = panel.sums if folds is Folds.NEVER else panel.totals
            code.call_routine("epilogue", self.row, self.rows, *columns, source)
            return
        totals, column_sums = self.buffer("totals"), self._column_sums(panel)
        for skip in code.loop(0, self.rows, FOLD_ROWS):
            place = self.row + skip, code.min(self.rows - skip, FOLD_ROWS), *columns
            sums = panel.sums.at(skip * PANEL_BYTES), self.row_sums.at(skip * WORD), column_sums
            code.call_routine("fold", *place, 0, code.field("K"), *sums, totals)
            code.call_routine("epilogue", *place, totals)

    def panel(self, number: Value) -> Panel:
        field = self.code.field
        column, lines = self.first_column + number * PANEL, number * field("row_capacity")
        return Panel(
            number,
            column,
            self.code.min(field("N") - column, PANEL),
            self.buffer("sums").at(lines * PANEL_BYTES),
            self.buffer("totals").at(lines * TOTALS_PITCH),
        )

    def packed_weights(self, packed: Tensor, column: Value) -> Value:
        """The start of the prepacked panel that begins with a column."""
        code = self.code
        index = [*row_index(code, self.row, len(packed.dims))[:-1], code.index(0), column]
        return packed.address(code, packed.offset(code, index))

    def multiply_stripe(self) -> None:
        code, task, zero = self.code, self.task, self.code.index(0)
        with code.when(self.is_new_block):
            code.call_routine("pack", self.row, self.rows, self.src, self.row_sums)
        if task.packed:
            weights = self.packed_weights(task.packed, self.first_column)
            self.multiply_panel(self.panel(zero), weights, zero, self.padded_k, self.multiply)
        elif task.in_place_rows:
            is_low = code.field("row_capacity") <= task.in_place_rows
            code.branch(is_low, self._multiply_in_place, self._gather_and_multiply)
        else:
            self._gather_and_multiply()

    def _gather_and_multiply(self) -> None:
        code, slab_length = self.code, self.code.field("slab_length")
        for start in code.loop(0, self.padded_k, slab_length):
            stop = code.min(start + slab_length, self.padded_k)
            slab = start, stop - start, self.first_column, self.stripe_columns
            code.call_routine("gather", self.row, *slab, self.gathered)
            for number in code.loop(0, self.panels):
                weights = self.gathered.at(number * code.field("gathered_pitch"))
                self.multiply_panel(self.panel(number), weights, start, stop, self.multiply)

    def _multiply_in_place(self) -> None:
        # Nothing is gathered on this path, so that buffer holds the sums of the current block of K.
        place = self.row, self.rows, self.first_column, self.stripe_columns
        self.code.call_routine("in_place", *place, self.src, self.buffer("sums"), self.gathered)

    def multiply_panel(
        self,
        panel: Panel,
        weights: Value,
        first: Value,
        stop: Value,
        multiply: Callable[[Product], None],
    ) -> None:
        """Multiply a range of K, for which a panel's packed weights start at `weights`."""
        code, task, segment = self.code, self.task, self.code.field("segment")
        if task.scales_sums:
            size = code.where(first == 0, self.rows * PANEL_BYTES, 0)
            for offset in code.loop(0, size, CACHE_LINE):
                panel.sums.at(offset).store(code.constant(0, I32, CACHE_LINE // WORD))
        for start in code.loop(first, stop, self.microkernel.block_length):
            length = code.min(stop - start, self.microkernel.block_length)
            if task.decoder.has_parameters or task.scales_sums:
                place = self.row, start, length, panel.column, panel.columns
                code.call_routine("stage", *place, self.row_sums, self.pieces)
            for skip in code.loop(0, length, segment):
                k, part = start + skip, code.min(length - skip, segment)
                operands = self.packed_src(start, skip), weights.at((k - first) * self.k_bytes)
                is_first = (k % segment == 0).to(I64, signed=False)
                multiply(Product(panel, k, part, *operands, is_first))
                if task.folds is Folds.BY_SEGMENT:
                    self._fold(panel, k, part)

    def packed_src(self, start: Value, skip: Value) -> Value:
        """The first row's element that lies `skip` past the start of a block of K."""
        element_bytes = WORD // self.microkernel.k_per_step
        return self.src.at((start * self.code.field("row_capacity") + skip) * element_bytes)

    def sizes(self, product: Product) -> tuple[Value, Value, Value]:
        """The rows, the columns and the steps that a kernel is given."""
        return self.height, product.panel.columns, product.length // self.microkernel.k_per_step

    def multiply(self, product: Product) -> None:
        call, pieces, sizes = self.code.call_routine, self.pieces, self.sizes(product)
        panel, _, length, a, packed, is_first = product

        def in_tiles() -> None:
            b = packed
            if not self.task.decoder.is_identity:
                call("expand", packed, pieces, b := self.buffer("expanded"), *sizes[1:])
            ahead = packed.at(self.microkernel.block_length * self.k_bytes), length * self.k_bytes
            call("microkernel", a, b, panel.sums, *sizes, is_first, *ahead, pieces)

        self.code.branch(
            self.height > GEMV_ROWS,
            in_tiles,
            lambda: call("gemv", a, packed, pieces, panel.sums, *sizes, is_first),
        )

    def _fold(self, panel: Panel, k: Value, length: Value) -> None:
        code, field, segment = self.code, self.code.field, self.code.field("segment")
        ordinal, end = k // segment, code.min(k + length, field("K"))
        begin = ordinal * segment
        with code.when((end == begin + segment) | (end == field("K"))):
            row_sums = self.row_sums.at(ordinal * field("row_capacity") * WORD)
            place = self.row, self.rows, panel.column, panel.columns, begin, end - begin
            sums = panel.sums, row_sums, self._column_sums(panel)
            code.call_routine("fold", *place, *sums, panel.totals)

    def _column_sums(self, panel: Panel) -> Value:
        """The products of the row of ones, if there is one."""
        return panel.sums.at(self.rows * PANEL_BYTES)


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
