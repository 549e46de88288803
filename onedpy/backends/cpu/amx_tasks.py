"""How a matmul on AMX tiles is cut into tasks, and the scratch that each of its threads needs."""

from __future__ import annotations

from collections.abc import Sequence

from onedpy.backends.cpu.kernels.amx.microkernel import STRIP_ROWS
from onedpy.backends.cpu.kernels.gather import Contiguous
from onedpy.backends.cpu.kernels.in_place import BY_ROWS_HEIGHT
from onedpy.backends.cpu.kernels.microkernel import TILE_ROWS
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES
from onedpy.backends.cpu.matmul_tasks import SLAB_BYTES, TaskGrid, rows_and_run
from onedpy.jit import amx
from onedpy.memory.layout import ceil_div, round_up
from onedpy.symbolic import largest, recomputed, smallest

BLOCK_ROWS = 256  # Taller blocks leave room for too few panels of sums.
STRIPE_PANELS = 16  # So many panels amortise packing the rows.
STRIPE_ROWS = 2048  # The sums of so many rows of one panel stay in L2, beside the inputs.
KEPT_SRC_BYTES = 512 << 10  # So much packed src stays in L2 from one stripe to the next.
# Fetching a row of src or a column of weights takes as long as so many products for each element.
ROW_COST, COLUMN_COST = 96, 64
LAG_TASKS = 0.5  # Threads differ in speed, so the last one ends about so many tasks late.


class FewRowsGrid(TaskGrid):
    """The vector kernels' grid, whose scratch stays small since tiles take taller problems."""

    @property
    def most_rows(self) -> int:
        runs = self.all_rows // rows_and_run(self.problem)[1]
        return smallest(super().most_rows, runs * round_up(BY_ROWS_HEIGHT, TILE_ROWS))


class TileGrid(TaskGrid):
    @property
    def most_rows(self) -> int:
        return BLOCK_ROWS

    def _cut(self, run_rows: int, contiguous: Contiguous | None, active: int) -> tuple[int, int]:
        runs, extra = self.all_rows // run_rows, self.extra_rows
        kept_rows = KEPT_SRC_BYTES // self.row_bytes
        slab_panels = max(SLAB_BYTES // self.block_bytes, 1)  # They are gathered together.
        # Narrow tasks balance best, but rows of weights are gathered faster in long runs.
        kept_width = slab_panels if contiguous is Contiguous.ROWS else 1
        shape = run_rows, runs, self.panels, extra
        block_rows, width = _best_task(*shape, kept_rows, kept_width, active)
        capacity = round_up(block_rows + extra, amx.ROWS)
        self.fields.update(
            keeps_src=smallest(kept_rows // capacity, 1),
            slab_panels=slab_panels,
            gathered_pitch=self.block_bytes,
        )
        return self._cut_rows(run_rows, block_rows, capacity), width

    def _block_buffers(self) -> dict[str, int]:
        rows = smallest(round_up(self.all_rows + self.extra_rows, amx.ROWS), self.most_rows)
        panels = smallest(self.panels, STRIPE_PANELS)
        whole = rows * self.row_bytes
        return {
            "src": largest(whole // self.blocks_of_k, smallest(whole, KEPT_SRC_BYTES)),
            "row_sums": rows * self.row_sums_bytes,
            "gathered": 0 if self.task.packed else smallest(panels * self.block_bytes, SLAB_BYTES),
            "sums": smallest(rows * panels, STRIPE_ROWS) * PANEL_BYTES,
            "row_flags": rows,
            "panel_flags": STRIPE_PANELS,
        }


@recomputed
def _best_task(
    run_rows: int, runs: int, panels: int, extra: int, kept_rows: int, kept_width: int, threads: int
) -> tuple[int, int]:
    """The rows and the panels of a task, such that the busiest thread ends soonest.

    A thread keeps at most `kept_rows` packed, and such tasks are `kept_width` panels wide.
    """
    lag = LAG_TASKS * (threads > 1)

    def time(rows: int, width: int) -> float:
        stripes, height = ceil_div(panels, width), round_up(rows + extra, amx.ROWS)
        tasks = ceil_div(runs * ceil_div(run_rows, rows) * stripes, threads)
        packs = ceil_div(tasks, stripes) if height <= kept_rows else tasks
        multiplying = (tasks + lag) * (height + COLUMN_COST) * width * PANEL
        return multiplying + (packs + lag) * ROW_COST * height

    def widths(height: int) -> Sequence[int]:
        widest = min(panels, STRIPE_PANELS, STRIPE_ROWS // height)
        return [min(widest, kept_width)] if height <= kept_rows else range(1, widest + 1)

    tallest = min(round_up(run_rows + extra, STRIP_ROWS), BLOCK_ROWS)
    shapes = (
        (min(height - extra, run_rows), width)
        for height in range(STRIP_ROWS, tallest + 1, STRIP_ROWS)
        for width in widths(height)
    )
    return min(shapes, key=lambda shape: time(*shape))
