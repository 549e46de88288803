"""Describes the H100, and the tilings that its kernels implement, to the GEMM planner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from onedpy.backends.gpu.gemm.architecture import CostParameters, MmaCost
from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.gemm.architecture import NvidiaArchitecture
from onedpy.backends.nvidia.sm90 import registers, tensor_map
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.geometry import Window

SPLITS = (1, 2, 4)


class Hopper(NvidiaArchitecture):
    def tilings(self, mainloop: Mainloop) -> Iterable[Tiling]:
        """They range from bandwidth-bound tiles of a few rows to compute-bound ones of 256."""
        is_mixed = mainloop.kind is MainloopKind.MIXED_INPUT
        one, two = (partial(Tiling, mainloop, warpgroups) for warpgroups in (1, 2))
        # Narrow weights make small stages, which would spend too long at their barriers.
        atoms = 2 if mainloop.converts_weights else 1
        found = [
            # Two of these blocks fit on an SM, so a launch can start while the one before it ends.
            *(one(16, split_k=n, blocks_per_sm=2, swizzle_atoms=2 * atoms) for n in SPLITS),
            *(one(32, split_k=n, blocks_per_sm=2, swizzle_atoms=2) for n in SPLITS),
            *(one(64, split_k=n, swizzle_atoms=2) for n in (1, 2)),
            *(one(128, split_k=n, swizzle_atoms=atoms) for n in (1, 2)),
            two(64, swizzle_atoms=2),
            two(128, swizzle_atoms=atoms),
            *(two(block_m, multicast=n) for block_m in (192, 256) for n in (1, 2)),
        ]
        from_registers = registers.always_holds_weights(mainloop)
        if not (mainloop.has_pixels or (from_registers and mainloop.kind is MainloopKind.DIRECT)):
            found += [two(256, multicast=n, variable_m=True) for n in (1, 2)]
        if mainloop.dst_group > self.warpgroup_tile_n:
            return dict.fromkeys(replace(t, warpgroups=2, blocks_per_sm=1) for t in found)
        if mainloop.has_pixels:  # With few channels, a tile is tall or shares its SM.
            found += [one(256), one(128, blocks_per_sm=2), one(64, blocks_per_sm=3)]
        if mainloop.widens:
            found += [one(64, blocks_per_sm=2)]
        if is_mixed:
            sliced = partial(two, sliced_k=True)
            found += [
                two(32, swizzle_atoms=4),
                sliced(16, blocks_per_sm=2, swizzle_atoms=4),
                sliced(32, split_k=2, blocks_per_sm=2, swizzle_atoms=2),
                *(sliced(64, split_k=n, swizzle_atoms=4) for n in (1, 2)),
            ]
        if is_mixed and mainloop.weights.bits == 4:
            mma_sync = partial(one, swizzle_atoms=4, uses_mma_sync=True, scales_accumulators=True)
            found += [mma_sync(8, split_k=n, blocks_per_sm=3) for n in SPLITS]
            found += [
                replace(mma_sync(8, blocks_per_sm=2, swizzle_atoms=8), warpgroups=2, sliced_k=True)
            ]
            found += [mma_sync(16, split_k=n, blocks_per_sm=2) for n in SPLITS]
        if mainloop.block_scales and mainloop.order is WeightsOrder.K_MAJOR and not from_registers:
            blockwise = partial(two, blockwise=True)
            found += [blockwise(128), blockwise(256), blockwise(256, multicast=2)]
            found += [blockwise(256, multicast=2, variable_m=True)]
        return found

    def can_load(self, desc: MemoryDesc) -> bool:
        return tensor_map.is_addressable(desc)

    def can_unfold(self, window: Window) -> bool:
        return tensor_map.has_im2col_map(window)


H100 = Hopper(
    shared_bytes_per_sm=228 << 10,
    barrier_bytes=16,
    min_stages=3,
    max_stages=12,
    stores_blocked=False,
    # `benchmarks.nvidia.fit` fits these costs together to timings on an H200. They rank tilings
    # well, but they are not the hardware's own figures.
    costs=CostParameters(
        mma={
            "direct": MmaCost(per_row=0.428, fixed=7.64, stall=0.0425),
            "promoted": MmaCost(per_row=0.544, fixed=0.0658, stall=20.8),
            "scaled": MmaCost(per_row=0.733, fixed=5.58, stall=13.5),
            "scaled_columns": MmaCost(per_row=0.515, fixed=0.569, stall=15.8),
            "blockwise": MmaCost(per_row=0.465, fixed=0.118, stall=31),
            "mixed_input": MmaCost(per_row=0.351, fixed=35.2, stall=10.4),
            "scales_accumulators": MmaCost(per_row=1.35, fixed=17.3, stall=5.99),
        },
        dequantize_8_bit=2.55,
        dequantize_e2m1=0.701,
        widen_to_s8=20.6,
        widen_to_fp8=43.5,
        widen_fp8_src=0,
        promotion=0.343,
        group_scales=109,
        variable_m=9.32,
        k_tile=41.6,
        load_latency=1760,
        dram_bandwidth=2320,
        reread=0.0837,
        l2_bandwidth=53800,
        sm_bandwidth=77.9,
        epilogue_throughput=7.95,
        prologue=2580,
        multicast_prologue=1400,
        tile=1080,
        warp=0,
        sliced_k=1020,
        split_k=612,
        split_k_per_row=8.37,
        early_pdl_trigger=1170,
        large_cluster_occupancy=0.91,  # Each cluster must fit in one GPC.
        overlap_norm=2.88,
    ),
)
