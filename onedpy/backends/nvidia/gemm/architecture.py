"""What every NVIDIA card's tensor cores have in common, for the GEMM planner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onedpy.backends.gpu.gemm.architecture import Architecture
from onedpy.backends.gpu.gemm.mainloop import WeightsOrder
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Factor, Tag

WARP_SIZE, WARPGROUP_SIZE = 32, 128
REGISTERS_PER_SM = 64 << 10
SWIZZLE_BYTES = 128
PACKED_WARP_BYTES, PACKED_BOX_BYTES = 16 * WARP_SIZE, 16 * WARPGROUP_SIZE
"""A box of packed weights has 16 bytes for each thread of a warpgroup."""


@dataclass(frozen=True, kw_only=True, eq=False)
class NvidiaArchitecture(Architecture):
    """wgmma and mma.sync take the same fragments, so weights are packed alike for every card."""

    reserved_shared_bytes: int = 1 << 10
    warpgroup_tile_n: int = 64
    mma_k_bytes: int = 32
    swizzle_bytes: int = SWIZZLE_BYTES
    swizzle_rows: int = 8
    block_m_step: int = 32
    # These two keep coordinates and the tile scheduler's counters within 32 bits.
    max_dim: int = 2**27
    max_tiles: int = 2**30

    def packed_weights_layout(
        self, dims: tuple[int, ...], dtype: DataType, src: DataType
    ) -> MemoryDesc:
        """Each box of 64 columns is in the order of the MMAs' A fragments.

        That is by warp, then by thread, then by MMA, and last the elements of a fragment in the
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


class WeightsBox(NamedTuple):
    """One box of a stage's weights, as kernels/stage.cuh describes. TMA loads it at once."""

    width: int
    """The bytes of a row."""
    rows: int
    k: int
    """The length of K that it covers."""

    @classmethod
    def of(cls, tiling: Tiling) -> WeightsBox:
        mainloop, columns = tiling.mainloop, tiling.warpgroup_n
        dtype = mainloop.weights
        if mainloop.order is WeightsOrder.N_MAJOR:
            return cls(dtype.nbytes(columns), mainloop.swizzle_k, mainloop.swizzle_k)
        if mainloop.order is WeightsOrder.PACKED:
            width = tiling.warps * PACKED_WARP_BYTES
            return cls(width, tiling.warpgroup_tiles, width // dtype.nbytes(columns))
        width = min(dtype.nbytes(tiling.warpgroup_k), SWIZZLE_BYTES)
        return cls(width, tiling.block_n, width * 8 // dtype.bits)
