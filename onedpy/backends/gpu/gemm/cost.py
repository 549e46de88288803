"""The cost model: predicts a tiling's time in cycles, from its architecture's CostParameters."""

from __future__ import annotations

import math

from onedpy.backends.gpu.gemm.mainloop import FP8, MainloopKind
from onedpy.backends.gpu.gemm.tiling import WARPGROUP_WARPS, GemmShape, Tiling
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div, round_up

EXPERT_IMBALANCE = 1.75
"""The ratio of the busiest expert's rows to the mean."""


def cycles(tiling: Tiling, shape: GemmShape, sms: int) -> float:
    """The kernel's time. A grouped GEMM is taken to be routed at random, as the host cannot see."""
    if tiling.blockwise and tiling.variable_m and not shape.is_grouped:
        return math.inf  # Its heights are too coarse for anything but experts' ragged ends.
    costs = tiling.arch.costs
    matrices, m_tiles = _m_tiles(tiling, shape)
    rows = shape.m * (1 if shape.is_grouped else shape.batches) / m_tiles
    clusters = m_tiles * ceil_div(shape.n, tiling.multicast * tiling.block_n)
    blocks = clusters * tiling.multicast * tiling.split_k
    usable_sms = sms if tiling.split_k <= 2 else max(int(sms * costs.large_cluster_occupancy), 1)
    wave_size = usable_sms * tiling.blocks_per_sm
    k_tiles = ceil_div(ceil_div(shape.k, tiling.block_k), tiling.split_k)
    dram = tiling.mainloop.weights.nbytes(matrices * shape.n * shape.k) / costs.dram_bandwidth
    dram *= 1 + costs.reread * min(m_tiles / matrices - 1, 1)

    if shape.is_grouped and blocks <= wave_size:  # A single wave lasts as long as its tallest tile.
        rows = min(rows * EXPERT_IMBALANCE, tiling.block_m)

    def wave(tiles: int) -> float:
        parts = max(wave_size // tiles, 1) if tiling.variable_m else 1
        k_tile = _k_tile(tiling, shape, tiles * parts, usable_sms, rows / parts)
        return _norm(costs.overlap_norm, k_tiles * k_tile, dram * tiles / blocks)

    full_waves, tail = divmod(blocks, wave_size)
    mainloops = full_waves * wave(wave_size) + (tail and wave(tail))
    overhead = _overhead(tiling, rows, full_waves + bool(tail))
    overhead += costs.warp * ceil_div(blocks, sms) * tiling.warpgroups * tiling.warps
    return mainloops + overhead - costs.early_pdl_trigger * tiling.early_pdl_trigger(shape, sms)


def _m_tiles(tiling: Tiling, shape: GemmShape) -> tuple[int, int]:
    """How many matrices have any rows, and how many tiles along M cover them all."""
    if not shape.is_grouped:
        return shape.batches, shape.batches * ceil_div(shape.m, tiling.block_m)
    matrices = max(round(shape.batches * -math.expm1(-shape.m / shape.batches)), 1)
    return matrices, max(matrices, round(shape.m / tiling.block_m + matrices / 2))


def _k_tile(tiling: Tiling, shape: GemmShape, blocks: int, sms: int, rows: float) -> float:
    """The time of one mainloop iteration, on the busiest SM of a wave of `blocks`."""
    arch = tiling.arch
    costs, blocks_on_sm = arch.costs, ceil_div(blocks, sms)
    mma_rows = float(tiling.warpgroup_m)
    loaded_rows = float(tiling.multicast * tiling.rows_per_load(shape))
    if tiling.variable_m:  # The model takes the point between the mean height and the tallest.
        tallest = math.ceil(rows / arch.block_m_step) * arch.block_m_step
        mma_rows = loaded_rows = (rows + tallest) / 2
        if tiling.blockwise:  # Each warpgroup multiplies at least one wgmma's rows.
            mma_rows = max(mma_rows, tiling.warpgroups * arch.warpgroup_tile_n)

    per_row, fixed, stall = costs.mma[tiling.mainloop_variant]
    mma = per_row * mma_rows + fixed + costs.variable_m * tiling.variable_m
    mma += _conversions(tiling, mma_rows)
    mmas = tiling.swizzle_atoms // tiling.k_slices * arch.swizzle_bytes // arch.mma_k_bytes
    mmas *= tiling.tiles_per_warpgroup
    tensor_cores = blocks_on_sm * tiling.warpgroups * tiling.warps / WARPGROUP_WARPS * mmas * mma
    one_warpgroup = mmas * (mma + stall) + costs.k_tile

    weights_bytes = tiling.stage_weights_bytes
    src_bytes = tiling.swizzle_atoms * arch.swizzle_bytes * loaded_rows
    return _norm(
        costs.overlap_norm,
        max(tensor_cores, one_warpgroup),
        blocks_on_sm * (weights_bytes + src_bytes) / costs.sm_bandwidth,
        blocks * (weights_bytes + src_bytes / tiling.multicast) / costs.l2_bandwidth,
        costs.load_latency / tiling.stages_in_flight,
    )


def _conversions(tiling: Tiling, rows: float) -> float:
    """What converting the weights and applying their scales add to each MMA."""
    costs, mainloop = tiling.arch.costs, tiling.mainloop
    is_integer, total = mainloop.src.is_integer, 0.0
    if mainloop.kind is MainloopKind.MIXED_INPUT:
        total += costs.dequantize_8_bit * (mainloop.weights.bits == 8)
        total += costs.dequantize_e2m1 * (mainloop.weights is DataType.f4_e2m1)
        total += costs.group_scales * bool(mainloop.group_size) / tiling.group_k
    if mainloop.src in FP8:
        total += costs.widen_fp8_src * rows
    if mainloop.widens:
        total += costs.widen_to_s8 if is_integer else costs.widen_to_fp8
    if mainloop.kind is MainloopKind.PROMOTED and mainloop.group_size:
        factors = mainloop.row_scales + mainloop.row_zero_points + bool(mainloop.column_words)
        total += costs.promotion * (is_integer + factors) * rows * mainloop.mma_k / tiling.group_k
    return total


def _overhead(tiling: Tiling, rows: float, waves: int) -> float:
    """The time outside the mainloops: the prologue, the reductions and the epilogues."""
    costs, split_k = tiling.arch.costs, tiling.split_k
    exposed = 1 if tiling.overlaps_epilogue else waves
    elements = round_up(math.ceil(rows), tiling.max_subtile_rows) * tiling.block_n / split_k
    reduction = costs.sliced_k * (tiling.k_slices - 1)
    if split_k > 1:
        reduction += (costs.split_k + costs.split_k_per_row * rows) * split_k
    prologue = costs.prologue + costs.multicast_prologue * (tiling.multicast > 1)
    epilogues = exposed * elements / costs.epilogue_throughput
    return prologue + waves * (costs.tile + reduction) + epilogues


def _norm(p: float, *times: float) -> float:
    return float(sum(time**p for time in times) ** (1 / p))
