"""Estimates a thread's registers, to rule out the tilings that would spill."""

from __future__ import annotations

from onedpy.backends.gpu.gemm.mainloop import FP8, ColumnWords, MainloopKind
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.gemm.architecture import REGISTERS_PER_SM, WARP_SIZE

MAX_REGISTERS = 255
MAINLOOP_REGISTERS = 72
"""Roughly what any mainloop needs for addresses, counters and the fragments that are in flight."""
GROUP_REGISTERS = 16
"""The promoted mainloop holds a group's fragments, and more for zero points and widened fp8."""
MAX_SHORT_ROWS, TALL_PRESSURE = 64, 3
"""In a taller tile, the assembler keeps several slabs' partial accumulators in flight."""


def threads(tiling: Tiling) -> int:
    return tiling.warpgroups * tiling.warps * WARP_SIZE


def accumulators(tiling: Tiling) -> int:
    return tiling.warpgroup_m // 2 * tiling.tiles_per_warpgroup


def fits_registers(tiling: Tiling, *, multiplies_fp8: bool) -> bool:
    mainloop, needed = tiling.mainloop, MAINLOOP_REGISTERS + accumulators(tiling)
    if mainloop.kind is MainloopKind.PROMOTED:
        copies = 1 + (mainloop.subtracts_zero_points or mainloop.row_zero_points)
        copies += mainloop.column_words is ColumnWords.EXCESS
        copies += 2 * (mainloop.src in FP8 and not multiplies_fp8)
        pressure = TALL_PRESSURE if tiling.warpgroup_m > MAX_SHORT_ROWS else 1
        needed += tiling.tiles_per_warpgroup * GROUP_REGISTERS * copies * pressure
    return needed <= min(
        REGISTERS_PER_SM // (tiling.blocks_per_sm * threads(tiling)), MAX_REGISTERS
    )
