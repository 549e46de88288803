"""Describes the H100, and the tilings that its kernels implement, to the GEMM planner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from onedpy.backends.gpu.gemm.architecture import Architecture, CostParameters, MmaCost
from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.sm90 import registers, tensor_map
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Factor, Tag

SPLITS = (1, 2, 4)


class Hopper(Architecture):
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
        if not (from_registers and mainloop.kind is MainloopKind.DIRECT):
            found += [two(256, multicast=n, variable_m=True) for n in (1, 2)]
        if mainloop.wide_dst_groups:
            return dict.fromkeys(replace(t, warpgroups=2, blocks_per_sm=1) for t in found)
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
            mma_sync = partial(one, swizzle_atoms=4, uses_mma_sync=True)
            found += [mma_sync(8, split_k=n, blocks_per_sm=3) for n in SPLITS]
            found += [sliced(8, blocks_per_sm=2, swizzle_atoms=8, uses_mma_sync=True)]
            found += [mma_sync(16, split_k=n, blocks_per_sm=2) for n in SPLITS]
        if mainloop.block_scales and mainloop.order is WeightsOrder.K_MAJOR and not from_registers:
            blockwise = partial(two, blockwise=True)
            found += [blockwise(128), blockwise(256), blockwise(256, multicast=2)]
            found += [blockwise(256, multicast=2, variable_m=True)]
        return found

    def can_load(self, desc: MemoryDesc) -> bool:
        return tensor_map.is_addressable(desc)

    def packed_weights_layout(
        self, dims: tuple[int, ...], dtype: DataType, src: DataType
    ) -> MemoryDesc:
        """Each TMA box of 64 columns is in the order of wgmma's A fragments.

        That is by warp, then by thread, then by wgmma, and last the elements of a fragment in the
        order in which kernels/dequantize.cuh or kernels/widen.cuh takes them.
        """
        batch, thread = len(dims) - 2, 128 // dtype.bits
        per_register = 32 // src.bits
        fragment = 4 * per_register
        strides = {(4, 16): (4, 1, 2), (8, 16): (1, 2, 4), (4, 8): (2, 1, 8)}
        element, column, half = strides[dtype.bits, src.bits]
        k = (
            Factor(per_register, element),
            Factor(4, thread),
            Factor(2, half),
            Factor(thread // fragment, fragment),
        )
        n = (Factor(8, 4 * thread), Factor(2, column), Factor(4, 32 * thread))
        order = (*range(batch), batch + 1, batch)
        return MemoryDesc(dims, dtype, Tag(order, ((),) * batch + (k, n)))


H100 = Hopper(
    shared_bytes_per_sm=228 << 10,
    reserved_shared_bytes=1 << 10,
    barrier_bytes=16,
    min_stages=3,
    max_stages=12,
    warpgroup_tile_n=64,
    mma_k_bytes=32,
    swizzle_bytes=tensor_map.SWIZZLE_BYTES,
    swizzle_rows=8,
    block_m_step=32,
    # These two keep TMA's coordinates and the tile scheduler's counters within 32 bits.
    max_dim=2**27,
    max_tiles=2**30,
    # The costs are fitted together to timings on an H100 SXM. They rank tilings well, but they are
    # not the hardware's own figures.
    costs=CostParameters(
        mma={
            "direct": MmaCost(per_row=0.33, fixed=26.7, stall=0.121),
            "promoted": MmaCost(per_row=0.527, fixed=0.164, stall=10.3),
            "scaled": MmaCost(per_row=0.54, fixed=35.6, stall=0.131),
            "scaled_columns": MmaCost(per_row=0.5, fixed=10, stall=10),
            "blockwise": MmaCost(per_row=0.479, fixed=0.299, stall=31),
            "mixed_input": MmaCost(per_row=0.186, fixed=32.9, stall=3.87),
            "mma_sync": MmaCost(per_row=1.38, fixed=7.64, stall=3.47),
        },
        dequantize_8_bit=19.9,
        dequantize_e2m1=5,
        widen_to_s8=3,
        widen_to_fp8=5,
        promotion=0.1,
        group_scales=529,
        variable_m=5.07,
        k_tile=77,
        load_latency=1840,
        dram_bandwidth=1670,
        l2_bandwidth=10700,
        sm_bandwidth=76.6,
        epilogue_throughput=2.94,
        prologue=2460,
        multicast_prologue=1760,
        tile=216,
        sliced_k=189,
        split_k=799,
        split_k_per_row=10.5,
        early_pdl_trigger=970,
        large_cluster_occupancy=0.91,  # Each cluster must fit in one GPC.
        overlap_norm=3.61,
    ),
)
