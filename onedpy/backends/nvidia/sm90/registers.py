"""How a Hopper block divides the register file, and what its consumers can keep in registers."""

from __future__ import annotations

from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import MAX_SCALE_GROUPS, Tiling
from onedpy.backends.nvidia.gemm.architecture import REGISTERS_PER_SM, WARP_SIZE, WARPGROUP_SIZE
from onedpy.memory.layout import ceil_div

ALLOCATION_UNIT, MAX_REGISTERS = 8, 248
REALLOCATED_REGISTERS = 240
"""What a consumer thread has after `setmaxnreg`, which kernels/matmul.cuh executes."""
MAINLOOP_REGISTERS = 28
"""Roughly what a mainloop needs for its addresses and counters."""
ATOM_REGISTERS = 16
"""What the A fragments of one swizzle atom take."""
ROWS_IN_FLIGHT = 64
"""The rows of partial accumulators that a short tile may have at once."""


def threads(tiling: Tiling) -> int:
    """The block's size. The producer is one warp, or a warpgroup if it gives registers away."""
    producer = WARPGROUP_SIZE if _reallocates(tiling) else WARP_SIZE
    return tiling.warpgroups * WARPGROUP_SIZE + producer


def mma_rows(tiling: Tiling) -> int:
    """The most rows of one wgmma. Partial accumulators for 256 would not fit beside the others."""
    is_promoted = tiling.mainloop.kind is MainloopKind.PROMOTED
    return 128 if is_promoted and tiling.block_m == 256 else tiling.block_m


def always_holds_weights(mainloop: Mainloop) -> bool:
    """Whether an 8-bit wgmma's weights pass through registers, as it cannot read them itself."""
    transposes = mainloop.order is WeightsOrder.N_MAJOR and mainloop.src.bits == 8
    has_zero_points = mainloop.subtracts_zero_points or mainloop.row_zero_points
    return mainloop.widens or transposes or has_zero_points


def holds_weights(tiling: Tiling) -> bool:
    """Whether this tiling passes 8-bit weights through registers, if only to sum them."""
    mainloop = tiling.mainloop
    return always_holds_weights(mainloop) or (mainloop.column_sums and tiling.block_m <= 128)


def groups_in_flight(tiling: Tiling) -> int:
    """The groups of K that the promoted mainloop multiplies before it waits for any of them."""
    return max(min(tiling.block_k // tiling.group_k, ROWS_IN_FLIGHT // tiling.block_m), 1)


def spare(tiling: Tiling) -> int:
    """The registers of a consumer thread that the mainloop leaves free."""
    kind = tiling.mainloop.kind
    used = MAINLOOP_REGISTERS + accumulators(tiling.block_m)
    if kind is MainloopKind.PROMOTED:
        used += accumulators(mma_rows(tiling)) * groups_in_flight(tiling)
    if kind is MainloopKind.MIXED_INPUT:  # It holds a dequantised k-tile, and the next scales.
        used += ATOM_REGISTERS * tiling.swizzle_atoms // tiling.k_slices + MAX_SCALE_GROUPS
    if holds_weights(tiling):
        used += ATOM_REGISTERS * (tiling.swizzle_atoms + tiling.mainloop.widens)
    return _per_consumer(tiling) - used


def accumulators(rows: int) -> int:
    """The registers of a thread that accumulate so many rows of a warpgroup tile."""
    return rows // 2


def _reallocates(tiling: Tiling) -> bool:
    return tiling.warpgroups == 2 and tiling.blocks_per_sm == 1


def _per_consumer(tiling: Tiling) -> int:
    if _reallocates(tiling):
        return REALLOCATED_REGISTERS
    # Each of an SM's four schedulers has a quarter of the registers, so warps count in fours.
    warpgroups = ceil_div(tiling.blocks_per_sm * threads(tiling), WARPGROUP_SIZE)
    each = REGISTERS_PER_SM // (warpgroups * WARPGROUP_SIZE)
    return min(each - each % ALLOCATION_UNIT, MAX_REGISTERS)
