"""How a compiled matmul is cut into tasks, and the scratch that each of its threads needs."""

from __future__ import annotations

import math

from onedpy.backends.cpu.kernels import pieces
from onedpy.backends.cpu.kernels.gather import Contiguous
from onedpy.backends.cpu.kernels.matmul import FOLD_ROWS, Folds, Task
from onedpy.backends.cpu.kernels.microkernel import TILE_ROWS
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.rows import TOTALS_PITCH, SrcPacking
from onedpy.backends.cpu.steps import useful_threads
from onedpy.jit.code import CACHE_LINE
from onedpy.memory.layout import Axis, ceil_div, round_up
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Matmul
from onedpy.runtime import threads

BLOCK_ROWS = 144  # So many rows amortise the decoding of a block of weights.
GATHERED_BLOCK_ROWS = 528  # So many amortise gathering the block as well.
PACKED_SRC_BYTES = 4 << 20  # The limit for each thread, unless a single tile of rows needs more.
SLAB_BYTES = 256 << 10  # So many bytes of gathered weights, or of a stripe's sums, stay in L2.
STRIPE_ROWS = SLAB_BYTES // PANEL_BYTES
STRIPE_PANELS = 32  # Longer runs of memory are read no faster.
TASKS_PER_THREAD = 4
PRODUCTS_PER_THREAD = 1 << 20  # Fewer products take less time than a hand-over to a thread.
MEMORY_BOUND_ROWS = 16  # Fewer rows take about as long, since the weights must still be read.


class TaskGrid:
    """Blocks of rows by stripes of panels. It adds the numbers that describe them to `fields`."""

    def __init__(
        self,
        problem: Matmul,
        task: Task,
        packing: SrcPacking,
        contiguous: Contiguous | None,
        fields: dict[str, int],
    ) -> None:
        self.problem, self.task, self.packing, self.fields = problem, task, packing, fields
        microkernel = packing.microkernel
        self.extra_rows = int(packing.has_row_of_ones)
        self.panels = ceil_div(problem.n, PANEL)
        self.blocks_of_k = ceil_div(problem.k, microkernel.block_length)
        self.block_bytes = problem.weights.dtype.nbytes(microkernel.block_length * PANEL)
        self.plane_row_bytes = self.blocks_of_k * microkernel.block_steps * WORD
        if records := packing.records:
            self.row_bytes = self.plane_row_bytes * records.pieces.planes
            self.row_sums_bytes = records.pieces.most(problem.k) * pieces.ROW_BYTES
        else:
            self.row_bytes = self.plane_row_bytes
            segments = ceil_div(problem.k, fields["segment"])
            self.row_sums_bytes = segments * WORD * packing.has_row_sums

        self.all_rows, run_rows = rows_and_run(problem)
        products = max(self.all_rows, MEMORY_BOUND_ROWS) * self.panels * PANEL * problem.k
        self.threads = useful_threads(products, PRODUCTS_PER_THREAD)
        active = min(self.threads, threads.get_num_threads())
        blocks, width = self._cut(run_rows, contiguous, active)
        fields.update(stripes=ceil_div(self.panels, width), stripe_columns=width * PANEL)
        self.tasks = blocks * fields["stripes"]

    @property
    def most_rows(self) -> int:
        """The most rows in a block, with any row of ones."""
        fitting = PACKED_SRC_BYTES // (self.row_bytes + self.row_sums_bytes)
        fitting = max(fitting // TILE_ROWS, 1) * TILE_ROWS
        return min(fitting, BLOCK_ROWS if self.task.packed else GATHERED_BLOCK_ROWS)

    def _cut(self, run_rows: int, contiguous: Contiguous | None, active: int) -> tuple[int, int]:
        """Return the number of blocks, and the panels of a stripe, for `active` threads."""
        runs, extra = self.all_rows // run_rows, self.extra_rows
        wanted = ceil_div(TASKS_PER_THREAD * active, runs * self.panels)
        blocks = max(ceil_div(run_rows, self.most_rows - extra), wanted)
        block_rows = min(round_up(ceil_div(run_rows, blocks) + extra, TILE_ROWS) - extra, run_rows)
        blocks = self._cut_rows(run_rows, block_rows, block_rows + extra)
        return blocks, self._cut_columns(contiguous, ceil_div(active, blocks)) if contiguous else 1

    def _cut_rows(self, run_rows: int, block_rows: int, capacity: int) -> int:
        """Describe the blocks of rows, whose buffers have `capacity` rows, and count them."""
        blocks = ceil_div(run_rows, block_rows)
        self.fields.update(
            block_rows=block_rows,
            run_rows=run_rows,
            run_blocks=blocks,
            row_capacity=capacity,
            plane_bytes=capacity * self.plane_row_bytes,
        )
        if self.problem.offsets:  # Each expert that has rows may add a partial block.
            blocks += min(self.problem.batch[0], run_rows)
        return self.all_rows // run_rows * blocks

    def _cut_columns(self, contiguous: Contiguous, sharers: int) -> int:
        """Shape the slab of unpacked weights, and return the panels of a stripe.

        Stripes are as wide as they can be while `sharers` threads get equally many.
        """
        height, fitting = self.fields["row_capacity"], SLAB_BYTES // self.block_bytes
        length, width = 1, fitting
        if contiguous is Contiguous.COLUMNS:
            length, width = min(fitting, self.blocks_of_k), 1
        elif height <= self.task.in_place_rows:
            width = STRIPE_PANELS
        self.fields["slab_length"] = length * self.packing.microkernel.block_length
        self.fields["gathered_pitch"] = length * self.block_bytes
        width = min(width, STRIPE_PANELS, STRIPE_ROWS // height)
        return ceil_div(self.panels, round_up(ceil_div(self.panels, width), sharers))

    def lay_out_buffers(self, cuts: pieces.Pieces | None) -> int:
        """Place the buffers, and return one thread's bytes."""
        task, microkernel = self.task, self.packing.microkernel
        buffers = self._block_buffers()
        total_rows = {Folds.BY_SEGMENT: buffers["sums"] // PANEL_BYTES, Folds.AT_THE_END: FOLD_ROWS}
        buffers |= {
            "row_range": 16,  # It holds the first row and the row count of the current block.
            "pieces": cuts.staged_bytes(microkernel.block_length) if cuts else 0,
            "expanded": 0 if task.decoder.is_identity else microkernel.block_steps * PANEL_BYTES,
            "totals": total_rows.get(task.folds, 0) * TOTALS_PITCH,
        }
        return place_buffers(self.fields, buffers)

    def _block_buffers(self) -> dict[str, int]:
        """The bytes of the buffers that depend on the size of a task.

        Scratch must not shrink as a dim grows, and a block or a stripe may, so these are bounds.
        """
        rows = sum_rows = min(self.all_rows + self.extra_rows, self.most_rows)
        gathered = 0
        if not self.task.packed:
            sum_rows = min(rows * min(self.panels, STRIPE_PANELS), STRIPE_ROWS)
            gathered = min(self.panels * self.blocks_of_k * self.block_bytes, SLAB_BYTES)
        return {
            "src": rows * self.row_bytes,
            "row_sums": rows * self.row_sums_bytes,
            "gathered": gathered,
            "sums": sum_rows * PANEL_BYTES,
        }


def place_buffers(fields: dict[str, int], lengths: dict[str, int]) -> int:
    """Record where each of a thread's buffers starts, and return the bytes of them all.

    Those include a spare cache line, since a scratchpad may be misaligned.
    """
    size = 0
    for name, length in lengths.items():
        fields[f"{name}_at"] = size
        size += round_up(length, CACHE_LINE)
    fields["thread_bytes"] = size + CACHE_LINE
    return size + CACHE_LINE


def rows_and_run(problem: Matmul) -> tuple[int, int]:
    """The rows in all, and how many in a row share one matrix of weights."""
    if problem.offsets:
        return problem.m, problem.m
    run = problem.m
    for axis in reversed(range(len(problem.batch))):
        if not all(_is_shared(operand, axis) for operand in problem.weights.operands):
            break
        run *= problem.batch[axis]
    return problem.m * math.prod(problem.batch), run


def _is_shared(operand: Operand, axis: int) -> bool:
    """Whether an operand is broadcast along an axis, by a dim of 1 or by a stride of 0."""
    return not operand.varies(axis) or operand.desc.axes[axis] == Axis(0)
