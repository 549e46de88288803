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
    src: str  # This field holds the address of src, and the next that of the packed weights.
    weights: str
    has_blank_row: bool
    centres: Centres


def emit_task(task: Task) -> Code:
    """Emit the routine that the pool runs for each task."""
    return _TaskWriter(task).emit()


class _TaskWriter:
    def __init__(self, task: Task) -> None:
        self.task, self.microkernel = task, task.decoder.microkernel
        self.code = code = Code(self.microkernel.isa, TASK_PARAMETERS)
        (number, thread, previous), field = code.arguments, code.field
        self.scratch, panels = thread_scratch(thread), field("group_panels")
        self.is_new_block = (previous < 0) | (previous // panels != number // panels)
        extents = 0, field("phases"), field("groups"), panels
        block, self.phase, self.group, panel = unravel(number, extents)

        self.sweep, self.row = Sweep(task.sliding, self.phase), block * field("block_rows")
        self.rows = code.min(self.sweep.rows - self.row, field("block_rows"))
        first = self.group * field("group_outputs")
        self.panel = first // PANEL + panel
        self.column = code.max(first, self.panel * PANEL)
        stop = code.min(first + field("group_outputs"), (self.panel + 1) * PANEL)
        self.columns = stop - self.column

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
        code, microkernel, decoder = self.code, self.microkernel, self.task.decoder
        block, width, sums = microkernel.block_length, microkernel.tile_n, self.buffer("sums")
        k_bytes, skipped = PANEL * decoder.dtype.bits // 8, self._skipped
        panel = code.field(self.task.weights, POINTER).at(self.panel * code.field("K") * k_bytes)
        columns, is_in_place = self.column % PANEL + self.columns, code.field("reads_in_place") != 0
        in_place = code.field(self.task.src, POINTER).at(self.row * code.field("src_pitch"))
        src = code.where(is_in_place, in_place, self.buffer("src"))
        height = self.rows + code.where(is_in_place, 0, int(self.task.has_blank_row))
        # A low tile is as wide as a panel, so from within the last one it would read too far.
        whole_tiles = (height + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS
        height = code.where(skipped % width == 0, height, whole_tiles)
        for start in code.loop(0, length, block):
            steps = code.min(length - start, block) // microkernel.k_per_step
            offset = (start + src_k) * (WORD // microkernel.k_per_step)
            packed = panel.at((start + weights_k) * k_bytes)
            b = packed.at((skipped & -width) * WORD)
            if not decoder.is_identity:
                expanded = self.buffer("expanded")
                code.call_routine("expand", b, b, expanded, columns - (skipped & -width), steps)
                b = expanded
            size = steps * microkernel.k_per_step * k_bytes
            b, is_first = b.at(skipped % width * WORD), (offset == 0).to(I64, signed=False)
            rest = columns - skipped, steps, is_first, packed.at(size), size, sums
            code.call_routine("microkernel", src.at(offset), b, sums, height, *rest)
            if self.task.has_blank_row:
                with code.when(is_in_place):
                    blank, last = self.buffer("blank").at(offset), sums.at(height * PANEL_BYTES)
                    code.call_routine("microkernel", blank, b, last, 1, *rest)

    @property
    def _skipped(self) -> Value:
        """The panel's columns before the group's that need not be multiplied."""
        microkernel = self.microkernel
        unit = microkernel.isa.lanes if microkernel.tile_n == PANEL else microkernel.tile_n
        return self.column % PANEL & -unit

    def _finish(self) -> None:
        code, table, totals = self.code, self.buffer("table"), self.buffer("totals")
        place, has_excess = (self.rows, self.column, self.columns), self.buffer("has_excess")
        sums = self.buffer("sums").at((self.column % PANEL - self._skipped) * WORD)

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
