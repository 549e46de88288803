"""Describes a card, and the tilings that the mma.sync kernels implement, to the GEMM planner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

from onedpy.backends.gpu.gemm.architecture import Architecture, CostParameters, MmaCost
from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.gemm.architecture import NvidiaArchitecture
from onedpy.backends.nvidia.sm80 import copies
from onedpy.backends.nvidia.sm80.tiling import AmpereTiling
from onedpy.memory.desc import MemoryDesc


class Ampere(NvidiaArchitecture):
    def tilings(self, mainloop: Mainloop) -> Iterable[Tiling]:
        """With few rows, slices of K give an SM warps enough. With many, warps take more columns."""
        one, two, four = (partial(AmpereTiling, mainloop, n) for n in (1, 2, 4))
        # Narrow weights make small stages, which would spend too long at their barriers.
        atoms = 2 if mainloop.weights.bits < mainloop.src.bits else 1
        side_by_side = [
            two(32, blocks_per_sm=2, swizzle_atoms=atoms),
            two(64, blocks_per_sm=2),
            two(64, swizzle_atoms=2),
            two(64, tiles_per_warpgroup=2),
            two(128, tiles_per_warpgroup=2),
            two(128),
        ]
        if mainloop.wide_dst_groups:
            return [two(16, blocks_per_sm=2, swizzle_atoms=atoms), *side_by_side]

        def short(block_m: int) -> list[Tiling]:
            return [
                one(block_m, blocks_per_sm=3, swizzle_atoms=atoms),
                two(block_m, sliced_k=True, blocks_per_sm=2, swizzle_atoms=2 * atoms),
                two(block_m, sliced_k=True, swizzle_atoms=2 * atoms),
                four(block_m, sliced_k=True, swizzle_atoms=4 * atoms),
            ]

        few_rows = short(16) + ([] if mainloop.kind is MainloopKind.PROMOTED else short(8))
        is_mixed = mainloop.kind is MainloopKind.MIXED_INPUT
        if is_mixed and mainloop.weights.is_integer and mainloop.weights.bits == 4:
            few_rows = [few_rows[0], *(replace(t, scales_accumulators=True) for t in few_rows)]
        return [
            *few_rows,
            *short(32),
            one(64, blocks_per_sm=2),
            two(64, sliced_k=True, swizzle_atoms=2),
            one(64, tiles_per_warpgroup=2, blocks_per_sm=2),
            one(128, tiles_per_warpgroup=2, blocks_per_sm=2),
            one(128, tiles_per_warpgroup=2),
            *side_by_side,
        ]

    def can_load(self, desc: MemoryDesc) -> bool:
        return copies.is_loadable(desc)


VARIANTS = "direct", "promoted", "scaled", "scaled_columns", "mixed_input", "scales_accumulators"
ON_H100 = Ampere(
    shared_bytes_per_sm=228 << 10,
    barrier_bytes=0,
    min_stages=2,
    max_stages=8,
    stores_blocked=True,
    # `benchmarks.nvidia.fit` fits these costs together to timings on an H100. They rank tilings
    # well, but they are not the hardware's own figures.
    costs=CostParameters(
        mma={
            name + ", shared src" * (n > 1): MmaCost(
                per_row=1.2 if n == 1 else 0.95,
                fixed=20 if "s_" in name or "mixed" in name else 12,
                stall=15,
            )
            for name in VARIANTS
            for n in (1, 2)
        },
        dequantize_8_bit=8,
        dequantize_e2m1=3,
        widen_to_s8=6,
        widen_to_fp8=10,
        promotion=0.3,
        group_scales=100,
        variable_m=1,
        k_tile=120,
        load_latency=1500,
        dram_bandwidth=1700,
        reread=0.08,
        l2_bandwidth=3500,
        sm_bandwidth=60,
        epilogue_throughput=6,
        prologue=2500,
        multicast_prologue=1,
        tile=1500,
        sliced_k=200,
        split_k=1,
        split_k_per_row=1,
        early_pdl_trigger=800,
        large_cluster_occupancy=1,
        overlap_norm=3,
    ),
)
H100_DRAM_BYTES_PER_CYCLE = 1693
CYCLES_PER_ROW = {(8, 0): 1.0, (8, 7): 1.0, (9, 0): 0.0, (10, 0): 0.0, (10, 3): 0.0}
"""The least that a warpgroup's MMA takes for each row, by the cards' published rates."""
SMALL_CARD_CYCLES_PER_ROW = 2.0


@cache
def describe(
    capability: tuple[int, int], shared_bytes_per_sm: int, dram_bytes_per_cycle: int
) -> Architecture:
    """The costs are an H100's, with the card's own rates for its matrix units and its memory."""
    costs, least = ON_H100.costs, CYCLES_PER_ROW.get(capability, SMALL_CARD_CYCLES_PER_ROW)
    costs = replace(
        costs,
        mma={name: c._replace(per_row=max(c.per_row, least)) for name, c in costs.mma.items()},
        dram_bandwidth=costs.dram_bandwidth * dram_bytes_per_cycle / H100_DRAM_BYTES_PER_CYCLE,
    )
    return replace(ON_H100, shared_bytes_per_sm=shared_bytes_per_sm, costs=costs)
