"""A tiling of the mma.sync kernels: each block computes one tile, and all its threads load it."""

from __future__ import annotations

from dataclasses import dataclass

from onedpy.backends.gpu.gemm.tiling import MIN_SCALE_BYTES, GemmShape, Tiling
from onedpy.concurrency import cached_property
from onedpy.memory.layout import round_up
from onedpy.symbolic import smallest

MAX_SCALE_BUFFER_BYTES = 8 << 10
SUBTILE_ROWS = 32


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
        return min(self.block_m, SUBTILE_ROWS)

    @property
    def buffers(self) -> int:
        """Each warpgroup has buffers of its own for each of its tiles."""
        return self.warpgroups * self.tiles_per_warpgroup

    @cached_property
    def epilogue_buffer_bytes(self) -> int:
        return self.subtile_bytes

    @property
    def scale_buffer_bytes(self) -> int:
        each = min(MIN_SCALE_BYTES // self.buffers, MAX_SCALE_BUFFER_BYTES)
        return each if self.mainloop.group_size else 0

    @property
    def buffer_bytes(self) -> int:
        return self.buffers * self.scale_buffer_bytes

    @property
    def stages_in_flight(self) -> int:
        return self.stages - 1

    @property
    def shared_bytes(self) -> int:
        return max(super().shared_bytes, self.buffers * self.epilogue_buffer_bytes)

    def rows_per_load(self, shape: GemmShape) -> int:
        return smallest(round_up(shape.m, self.arch.swizzle_rows), self.block_m)

    def blocks(self, shape: GemmShape, sms: int) -> int:
        return self.cluster_tiles(shape)
