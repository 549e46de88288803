"""How a compiled convolution is cut into tasks, and the scratch that each of its threads needs."""

from __future__ import annotations

import math

from onedpy.backends.cpu.kernels.convolution.sweep import PIXEL_BYTES
from onedpy.backends.cpu.kernels.convolution.task import Centres, Task
from onedpy.backends.cpu.kernels.convolution.unfold import OVERRUN
from onedpy.backends.cpu.kernels.microkernel import TILE_ROWS
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.rows import TOTALS_PITCH
from onedpy.backends.cpu.matmul_tasks import (
    BLOCK_ROWS,
    PACKED_SRC_BYTES,
    PRODUCTS_PER_THREAD,
    SLAB_BYTES,
    TASKS_PER_THREAD,
    place_buffers,
)
from onedpy.backends.cpu.steps import useful_threads
from onedpy.jit.code import CACHE_LINE
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.primitives.filters import Convolution
from onedpy.primitives.problem import Problem
from onedpy.runtime import threads
from onedpy.symbolic import largest, smallest


class PixelGrid:
    """Blocks of pixels by phases, groups and panels. It adds what describes them to `fields`."""

    def __init__(self, problem: Convolution, task: Task, fields: dict[str, int]) -> None:
        self.task, self.fields = task, fields
        microkernel, outputs = task.decoder.microkernel, problem.group_outputs
        self.tap_bytes = fields["tap_length"] * WORD // microkernel.k_per_step
        # With an odd number of lines between them, the rows use all the sets of a cache.
        lines = ceil_div(problem.window.taps * self.tap_bytes + OVERRUN, CACHE_LINE) | 1
        self.pitch = lines * CACHE_LINE
        latest_start = PANEL - math.gcd(outputs, PANEL) if problem.groups > 1 else 0
        panels = ceil_div(latest_start + outputs, PANEL) if PANEL % outputs else 1

        batch, _, *image = problem.dst.desc.dims
        self.pixels = batch * math.prod(image)
        rows = batch * math.prod(ceil_div(n, fields[f"phases{d}"]) for d, n in enumerate(image))
        products = self.pixels * problem.groups * panels * PANEL * fields["K"]
        self.threads = useful_threads(products, PRODUCTS_PER_THREAD)
        active = smallest(self.threads, threads.get_num_threads())

        per_block, extra = fields["phases"] * problem.groups * panels, int(task.has_blank_row)
        wanted = ceil_div(TASKS_PER_THREAD * (active - 1) + 1, per_block)
        blocks = largest(ceil_div(rows, self.most_rows - extra), wanted)
        block_rows = round_up(ceil_div(rows, blocks) + extra, TILE_ROWS) - extra
        fields.update(block_rows=block_rows, group_panels=panels, block_tasks=per_block)
        self.tasks = ceil_div(rows, block_rows) * per_block

    @property
    def most_rows(self) -> int:
        """The most rows in a block, with any blank row."""
        return min(max(PACKED_SRC_BYTES // self.pitch // TILE_ROWS, 1) * TILE_ROWS, BLOCK_ROWS)

    def plan_accesses(self, images: Problem, *, may_read_in_place: bool) -> None:
        """Decide whether the microkernel reads src where it lies, and whether it prefetches dst."""
        fields, weights = self.fields, self.task.decoder.dtype
        own_pitch = _pixel_pitch(images.src.desc) if may_read_in_place else 0
        fields.update(reads_in_place=int(own_pitch > 0), src_pitch=own_pitch or self.pitch)
        is_cached = weights.nbytes(fields["K"] * images.dst.desc.dims[-1]) <= SLAB_BYTES
        is_in_order = is_cached and not self.task.sliding.has_phases
        dst_bytes = fields["block_rows"] * _pixel_pitch(images.dst.desc) if is_in_order else 0
        fields["dst_share"] = dst_bytes // fields["block_tasks"]

    def lay_out_buffers(self) -> int:
        """Place the buffers, and return one thread's bytes, which never shrink as a dim grows."""
        decoder = self.task.decoder
        rows = smallest(round_up(self.pixels + 1, TILE_ROWS), self.most_rows)
        buffers = {
            "table": rows * PIXEL_BYTES,
            "src": rows * self.pitch,
            "row_sums": rows * WORD,
            "blank": self.tap_bytes + OVERRUN,
            "has_excess": WORD,
            "expanded": 0 if decoder.is_identity else decoder.microkernel.block_steps * PANEL_BYTES,
            "sums": (rows + 1) * PANEL_BYTES,
            "totals": 0 if self.task.centres is Centres.NEVER else rows * TOTALS_PITCH,
        }
        return place_buffers(self.fields, buffers)


def _pixel_pitch(desc: MemoryDesc) -> int:
    """The bytes from each pixel of [N, *spatial, C] to the next, or 0 if they are not even."""
    pitch = span = desc.axes[-2].stride
    for d in reversed(range(desc.rank - 1)):
        if desc.axes[d].stride != span:
            return 0
        span *= desc.dims[d]
    return desc.dtype.nbytes(pitch)
