"""A convolution's task: a block of one phase's pixels, times the part of a panel in one group.

A thread unfolds its block once, and keeps it while it moves from panel to panel.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from onedpy.backends.cpu.kernels.convolution.sweep import Sliding, Sweep
from onedpy.backends.cpu.kernels.matmul import thread_scratch
from onedpy.backends.cpu.kernels.microkernel import TILE_ROWS
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.tensor import unravel
from onedpy.backends.cpu.kernels.weights import Decoder
from onedpy.jit.code import CACHE_LINE, I32, I64, POINTER, TASK_PARAMETERS, Code, Index, Value


class Centres(Enum):
    """When a task takes its integer sums through the routine that centres them."""

    NEVER = auto()
    FOR_EXCESS = auto()
    ALWAYS = auto()


@dataclass(frozen=True)
class Task:
    sliding: Sliding
    decoder: Decoder
    has_blank_row: bool
    centres: Centres
    # These three name the fields that hold the tensors' addresses.
    src: str
    weights: str
    dst: str


def emit_task(task: Task) -> Code:
    """Emit the routine that the pool runs for each task."""
    return _TaskWriter(task).emit()


class _TaskWriter:
    def __init__(self, task: Task) -> None:
        self.task, self.microkernel = task, task.decoder.microkernel
        self.code = code = Code(self.microkernel.isa, TASK_PARAMETERS)
        (self.number, thread, previous), field = code.arguments, code.field
        self.scratch, panels = thread_scratch(thread), field("group_panels")
        self.is_new_block = (previous < 0) | (previous // panels != self.number // panels)
        extents = 0, field("phases"), field("groups"), panels
        block, self.phase, self.group, panel = unravel(self.number, extents)

        self.sweep, self.row = Sweep(task.sliding, self.phase), block * field("block_rows")
        self.rows = code.min(self.sweep.rows - self.row, field("block_rows"))
        first = self.group * field("group_outputs")
        self.panel = first // PANEL + panel
        self.column = code.max(first, self.panel * PANEL)
        stop = code.min(first + field("group_outputs"), (self.panel + 1) * PANEL)
        self.columns = stop - self.column
        # Products start at a whole vector of the panel, or at a whole tile if it has several.
        width = self.microkernel.tile_n
        self.skipped = self.column % PANEL & -(code.isa.lanes if width == PANEL else width)

    def buffer(self, name: str) -> Value:
        return self.scratch.at(self.code.field(f"{name}_at"))

    def emit(self) -> Code:
        code = self.code
        with code.when(self.rows > 0):
            with code.when(self.is_new_block):
                buffers = map(self.buffer, ("table", "src", "row_sums", "blank", "has_excess"))
                code.call_routine("unfold", self.phase, self.group, self.row, self.rows, *buffers)
            with code.when(self.columns > 0):
                self._multiply_taps()
                self._finish()
        return code

    def _multiply_taps(self) -> None:
        """A phase's taps are side by side in the rows, but not in the weights unless it has all."""
        code, sweep, length = self.code, self.sweep, self.code.field("tap_length")
        if not self.task.sliding.has_phases:
            self._multiply(0, 0, code.field("K"))
            return
        size = code.where(sweep.tap_count == 0, (self.rows + 1) * PANEL_BYTES, 0)
        for offset in code.loop(0, size, CACHE_LINE):
            self.buffer("sums").at(offset).store(code.constant(0, I32, CACHE_LINE // WORD))
        for tap in sweep.taps():
            self._multiply(tap.ordinal * length, tap.number * length, length)

    def _multiply(self, src_k: Index, weights_k: Index, length: Value) -> None:
        """Add a range of K to the sums, in blocks that fit the L1 cache."""
        code, microkernel, sums = self.code, self.microkernel, self.buffer("sums")
        k_bytes = PANEL * self.task.decoder.dtype.bits // 8
        panel = code.field(self.task.weights, POINTER).at(self.panel * code.field("K") * k_bytes)
        is_in_place = code.field("reads_in_place") != 0
        src, height = self._rows(is_in_place)
        columns = self.column % PANEL + self.columns - self.skipped
        for start in code.loop(0, length, microkernel.block_length):
            part = code.min(length - start, microkernel.block_length)
            steps, packed = part // microkernel.k_per_step, panel.at((start + weights_k) * k_bytes)
            weights = self._decoded(packed, columns, steps)
            offset = (start + src_k) * (WORD // microkernel.k_per_step)
            ahead = self._ahead(offset == 0, packed.at(part * k_bytes), part * k_bytes)
            rest = columns, steps, (offset == 0).to(I64, signed=False), *ahead, sums
            code.call_routine("microkernel", src.at(offset), weights, sums, height, *rest)
            if self.task.has_blank_row:
                with code.when(is_in_place):
                    blank, last = self.buffer("blank").at(offset), sums.at(height * PANEL_BYTES)
                    code.call_routine("microkernel", blank, weights, last, 1, *rest)

    def _rows(self, is_in_place: Value) -> tuple[Value, Value]:
        """Where the microkernel's rows start, and how many it multiplies."""
        code = self.code
        own = code.field(self.task.src, POINTER).at(self.row * code.field("src_pitch"))
        height = self.rows + code.where(is_in_place, 0, int(self.task.has_blank_row))
        # Only a tile of full height can be narrow. A wide one would read past the last panel.
        whole_tiles = (height + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS
        height = code.where(self.skipped % self.microkernel.tile_n == 0, height, whole_tiles)
        return code.where(is_in_place, own, self.buffer("src")), height

    def _decoded(self, packed: Value, columns: Value, steps: Value) -> Value:
        """A block of weights as the microkernel reads it, from the first column not skipped."""
        if self.task.decoder.is_identity:
            return packed.at(self.skipped * WORD)
        within_tile, expanded = self.skipped % self.microkernel.tile_n, self.buffer("expanded")
        tile = packed.at((self.skipped - within_tile) * WORD)
        self.code.call_routine("expand", tile, tile, expanded, columns + within_tile, steps)
        return expanded.at(within_tile * WORD)

    def _ahead(self, is_first: Value, weights: Value, size: Value) -> tuple[Value, Value]:
        """The address and the size of what is prefetched during a block of K.

        That is the next block of weights. If they all stay in the cache, a task's first block
        fetches its share of the dst of the next block of pixels instead.
        """
        code, share = self.code, self.code.field("dst_share")
        following = self.number + code.field("block_tasks")
        dst = code.field(self.task.dst, POINTER).at(following * share)
        fetches_dst = is_first & (share > 0)
        return code.where(fetches_dst, dst, weights), code.where(fetches_dst, share, size)

    def _finish(self) -> None:
        code, table, totals = self.code, self.buffer("table"), self.buffer("totals")
        place, has_excess = (self.rows, self.column, self.columns), self.buffer("has_excess")
        sums = self.buffer("sums").at((self.column % PANEL - self.skipped) * WORD)

        def directly() -> None:
            code.call_routine("epilogue", *place, table, sums)

        def centred() -> None:
            buffers = table, sums, self.buffer("row_sums"), has_excess, totals
            code.call_routine("centre", self.phase, self.group, *place, *buffers)
            code.call_routine("centred_epilogue", *place, table, totals)

        if self.task.centres is Centres.FOR_EXCESS:
            code.branch(has_excess.load(I32) == 0, directly, centred)
        else:
            (directly if self.task.centres is Centres.NEVER else centred)()
