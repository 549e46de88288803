"""A tiling of the mma.sync kernels: each block computes one tile, and all its threads load it."""

from __future__ import annotations

from dataclasses import dataclass

from onedpy.backends.gpu.gemm.tiling import MIN_SCALE_BYTES, GemmShape, Tiling
from onedpy.concurrency import cached_property
from onedpy.memory.layout import round_up
from onedpy.symbolic import smallest

MAX_WARP_SCALE_BYTES = 2 << 10
SUBTILE_ROWS = 32
PARKED_TILE_BYTES = 32
"""The end of shared memory holds the coordinates of the block's tile."""


@dataclass(frozen=True)
class AmpereTiling(Tiling):
    """Shared memory is scarce, so the epilogue buffers take the place of the drained stages."""

    @property
    def can_gather(self) -> bool:
        return True

    @property
    def overlaps_epilogue(self) -> bool:
        return False

    @property
    def max_subtile_rows(self) -> int:
        """The sums of a subtile's rows must fit one row of the buffer."""
        return min(self.warpgroup_m, SUBTILE_ROWS, self.warpgroup_n)

    @property
    def buffers(self) -> int:
        """Each warpgroup has buffers of its own for each of its tiles."""
        return self.warpgroups * self.tiles_per_warpgroup

    @cached_property
    def epilogue_buffer_bytes(self) -> int:
        return self.subtile_bytes

    @property
    def scale_buffer_bytes(self) -> int:
        of_warpgroup = min(MIN_SCALE_BYTES // self.warpgroups, self.warps * MAX_WARP_SCALE_BYTES)
        return of_warpgroup // self.tiles_per_warpgroup if self.mainloop.group_size else 0

    @property
    def buffer_bytes(self) -> int:
        return self.buffers * self.scale_buffer_bytes + PARKED_TILE_BYTES

    @property
    def stages_in_flight(self) -> int:
        return self.stages - 1

    @property
    def shared_bytes(self) -> int:
        return max(
            super().shared_bytes, self.buffers * self.epilogue_buffer_bytes + PARKED_TILE_BYTES
        )

    def rows_per_load(self, shape: GemmShape) -> int:
        return smallest(round_up(shape.m, self.arch.swizzle_rows), self.block_m)

    def blocks(self, shape: GemmShape, sms: int) -> int:
        return self.cluster_tiles(shape)
