"""Describes a card, and the tilings that the mma.sync kernels implement, to the GEMM planner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

from onedpy.backends.gpu.gemm.architecture import Architecture, CostParameters, MmaCost
from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.capabilities import ADA, BLACKWELL, GEFORCE_BLACKWELL_MAJOR
from onedpy.backends.nvidia.gemm.architecture import NvidiaArchitecture
from onedpy.backends.nvidia.sm80 import copies
from onedpy.backends.nvidia.sm80.registers import fits_registers
from onedpy.backends.nvidia.sm80.tiling import AmpereTiling
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.geometry import Window

SLICINGS = ((1, 4, 3), (2, 4, 2), (2, 2, 2), (2, 2, 4), (4, 2, 2), (4, 1, 4))
"""Each has a block's slices of K, the warps of one slice, and the blocks on an SM."""
TAP_MASK_BITS = 31
"""kernels/window_copier.cuh has so many bits for the taps along all the dims together."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Ampere(NvidiaArchitecture):
    multiplies_fp8: bool = False
    """Whether mma.sync takes fp8 as it is. On 9.0 and 10.x the assembler would only widen it."""
    max_wide_blocks: int = 3
    """The most blocks on an SM whose warps have several tiles. On Blackwell, three would spill."""

    def tilings(self, mainloop: Mainloop) -> Iterable[Tiling]:
        every = *_for_few_rows(mainloop), *_for_many_rows(mainloop, self.max_wide_blocks)
        found = [t for t in every if fits_registers(t, multiplies_fp8=self.multiplies_fp8)]
        if mainloop.dst_group > self.warpgroup_tile_n:
            return [t for t in found if t.warpgroups == 2 and not (t.sliced_k or t.sliced_m)]
        # Narrow tiles of N-major weights would read too little of each line.
        is_n_major = mainloop.order is WeightsOrder.N_MAJOR
        narrowest = self.warpgroup_tile_n if is_n_major else mainloop.dst_group
        return [t for t in found if t.warpgroup_n >= narrowest]

    def can_load(self, desc: MemoryDesc) -> bool:
        return copies.is_loadable(desc)

    def can_unfold(self, window: Window) -> bool:
        return sum(window.kernel) <= TAP_MASK_BITS


def _for_few_rows(mainloop: Mainloop) -> list[Tiling]:
    """Narrow tiles give every SM a block, with no reduction among blocks. Slices of K fill it."""
    # Narrow weights make small stages, which would spend too long at their barriers.
    atoms = 2 if mainloop.weights.bits < mainloop.src.bits else 1

    def sliced(block_m: int, slices: int, warps: int, blocks_per_sm: int) -> Tiling:
        whole = AmpereTiling(mainloop, slices, block_m, warps=warps, blocks_per_sm=blocks_per_sm)
        return replace(whole, sliced_k=slices > 1, swizzle_atoms=slices * atoms)

    heights = (16,) if mainloop.kind is MainloopKind.PROMOTED else (16, 8)
    found = [sliced(block_m, *each) for block_m in heights for each in SLICINGS]
    is_mixed = mainloop.kind is MainloopKind.MIXED_INPUT
    if is_mixed and mainloop.weights.is_integer and mainloop.weights.bits == 4:
        found = [found[0], *(replace(t, scales_accumulators=True) for t in found)]
    side_by_side = partial(AmpereTiling, mainloop, 2, blocks_per_sm=2, swizzle_atoms=atoms)
    return [*found, *(sliced(32, *each) for each in SLICINGS[:-1]), *map(side_by_side, (16, 32))]


def _for_many_rows(mainloop: Mainloop, max_wide_blocks: int) -> list[Tiling]:
    """The more tiles share a fragment of src, the less of shared memory's bandwidth it takes."""
    one, two = (partial(AmpereTiling, mainloop, warpgroups) for warpgroups in (1, 2))
    atoms = 4 if mainloop.kind is MainloopKind.MIXED_INPUT else 2
    sliced = partial(two, 64, sliced_k=True, tiles_per_warpgroup=2)
    found: list[Tiling] = [
        one(64, blocks_per_sm=2),
        *(two(64, blocks_per_sm=n) for n in (1, 2)),  # The first fits whatever the problem.
        *(one(64, tiles_per_warpgroup=2, blocks_per_sm=n) for n in range(2, max_wide_blocks + 1)),
        sliced(swizzle_atoms=atoms),
        sliced(swizzle_atoms=2, warps=2, blocks_per_sm=2),
        two(128),
        *(one(128, tiles_per_warpgroup=2, blocks_per_sm=n) for n in (1, 2)),
    ]
    # A warp with 64 columns and 64 rows reads the least, but converts its weights twice as often.
    if mainloop.kind is MainloopKind.DIRECT:
        square = partial(two, 128, sliced_m=True, tiles_per_warpgroup=4)
        found += [square(warps=2, blocks_per_sm=2), square()]
    return found


FITTED = Ampere(
    shared_bytes_per_sm=228 << 10,
    barrier_bytes=0,
    min_stages=2,
    max_stages=8,
    stores_blocked=True,
    # `benchmarks.nvidia.fit` fits these costs together to timings on an H200. They rank tilings
    # well, but they are not the hardware's own figures.
    costs=CostParameters(
        mma={
            "direct": MmaCost(per_row=1.25, fixed=24.4, stall=5.49),
            "direct x2": MmaCost(per_row=0.764, fixed=30.1, stall=6.81),
            "direct x4": MmaCost(per_row=0.98, fixed=4.01, stall=10.2),
            "promoted": MmaCost(per_row=1.72, fixed=20.8, stall=10.1),
            "promoted x2": MmaCost(per_row=1.42, fixed=21.4, stall=11.2),
            "scaled": MmaCost(per_row=1.48, fixed=14.5, stall=16.2),
            "scaled x2": MmaCost(per_row=1.39, fixed=12.1, stall=22.6),
            "scaled_columns": MmaCost(per_row=1.58, fixed=8.73, stall=7.26),
            "scaled_columns x2": MmaCost(per_row=1.21, fixed=12.2, stall=23.3),
            "mixed_input": MmaCost(per_row=1.24, fixed=18.9, stall=9.21),
            "mixed_input x2": MmaCost(per_row=0.993, fixed=17.4, stall=17.3),
            "scales_accumulators": MmaCost(per_row=1.25, fixed=18.8, stall=7.33),
        },
        dequantize_8_bit=9.04,
        dequantize_e2m1=3.91,
        widen_to_s8=3.26,
        widen_to_fp8=47.4,
        widen_fp8_src=0.517,
        promotion=0.38,
        group_scales=169,
        variable_m=0,
        k_tile=19,
        load_latency=461,
        dram_bandwidth=2660,
        reread=0.0561,
        l2_bandwidth=35800,
        sm_bandwidth=106,
        epilogue_throughput=2.63,
        prologue=1160,
        multicast_prologue=0,
        tile=3160,
        warp=35.3,
        sliced_k=32.6,
        split_k=0,
        split_k_per_row=0,
        early_pdl_trigger=632,
        large_cluster_occupancy=1,
        overlap_norm=2.05,
    ),
)
FITTED_DRAM_BYTES_PER_CYCLE = 2431
CYCLES_PER_ROW = {(8, 0): 1.0, (8, 7): 1.0, (9, 0): 0.0, (10, 0): 0.0, (10, 3): 0.0}
"""The least that a warpgroup's MMA takes for each row, by the cards' published rates."""
SMALL_CARD_CYCLES_PER_ROW = 2.0


@cache
def describe(
    capability: tuple[int, int], shared_bytes_per_sm: int, dram_bytes_per_cycle: int
) -> Architecture:
    """The costs are an H200's, with the card's own rates for its matrix units and its memory."""
    costs, least = FITTED.costs, CYCLES_PER_ROW.get(capability, SMALL_CARD_CYCLES_PER_ROW)
    has_fp8 = capability == ADA or capability[0] == GEFORCE_BLACKWELL_MAJOR
    costs = replace(
        costs,
        mma={name: c._replace(per_row=max(c.per_row, least)) for name, c in costs.mma.items()},
        widen_fp8_src=0 if has_fp8 else costs.widen_fp8_src,
        dram_bandwidth=costs.dram_bandwidth * dram_bytes_per_cycle / FITTED_DRAM_BYTES_PER_CYCLE,
    )
    return replace(
        FITTED,
        shared_bytes_per_sm=shared_bytes_per_sm,
        costs=costs,
        multiplies_fp8=has_fp8,
        max_wide_blocks=2 if capability >= BLACKWELL else FITTED.max_wide_blocks,
    )
