"""The ways to cut a problem into tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from onedpy.backends.nvidia.hopper.method import ATOM_BYTES, SLAB, Loop, Method
from onedpy.memory.layout import ceil_div

SM_SHARED_BYTES = 228 << 10
BLOCK_RESERVED_BYTES = 1 << 10
BARRIER_BYTES = 16
MIN_STAGES, MAX_STAGES = 3, 12
DESK_ROW_BYTES = (SLAB + 4) * 4
MIN_PANEL_BYTES = 16 << 10
"""Of all of a block's desks, where the main loop keeps scales on them."""
MAX_PANEL_GROUPS = 32


class Shape(NamedTuple):
    """What the cost of a problem depends on. For experts, `m` counts the rows of them all."""

    m: int
    n: int
    k: int
    batches: int = 1
    is_grouped: bool = False


@dataclass(frozen=True)
class Tiling:
    """One kernel's geometry. kernels/ring.cuh lays out shared memory by the same numbers."""

    method: Method
    warpgroups: int
    """Of consumers, side by side along N."""
    rows: int
    share: int = 1
    """Blocks that load the same rows once between them."""
    split: int = 1
    """Blocks that each take a slice of K."""
    resident: int = 1
    """Blocks that fit on a multiprocessor at once."""
    atoms: int = 1
    """Of K in one stage."""
    by_warp: bool = False
    """Whether the packed loop multiplies by each warp's mma, and not by wgmma."""

    def __str__(self) -> str:
        tile = f"{self.rows}x{self.columns}x{self.stage_k}"
        blocks = f"share {self.share} split {self.split} resident {self.resident}"
        return f"{tile} {blocks}" + " by warp" * self.by_warp

    @property
    def columns(self) -> int:
        return self.warpgroups * SLAB

    @property
    def stage_k(self) -> int:
        return self.atoms * self.method.atom_k

    @property
    def threads(self) -> int:
        """The producer is one warp, or a warpgroup if it has registers to give away."""
        return self.warpgroups * 128 + (128 if (self.warpgroups, self.resident) == (2, 1) else 32)

    @property
    def registers(self) -> int:
        """Of a consumer thread. Each of four schedulers has 512 for a lane of all its warps."""
        if self.threads == 384:
            return 240
        return min(512 // ceil_div(self.resident * self.threads, 128) // 8 * 8, 248)

    @property
    def mma_rows(self) -> int:
        """Partial sums for all of 256 rows would not fit in registers beside the sums."""
        return 128 if self.method.loop is Loop.PROMOTED and self.rows == 256 else self.rows

    @property
    def chunk_rows(self) -> int:
        """The most rows that the epilogue may take at a time."""
        return min(self.rows, 64 if self.resident == 1 else 32)

    @property
    def group_k(self) -> int:
        """How much of K has one set of scales, or one partial sum."""
        most = self.stage_k if self.method.loop is Loop.PACKED else self.method.atom_k
        return math.gcd(self.method.group, most)

    @property
    def desk_bytes(self) -> int:
        rows = self.chunk_rows + self.method.column_totals + self.method.row_totals
        return max(
            rows * DESK_ROW_BYTES, MIN_PANEL_BYTES // self.warpgroups if self.method.group else 0
        )

    @property
    def panel_steps(self) -> int:
        """The stages whose scales fit on the desk: a power of two, or 0 if not even one does."""
        if not self.method.group:
            return 1
        group_bytes = 4 * (self.rows + 4 + SLAB * self.method.column_scales)
        if self.method.loop is Loop.PACKED:
            group_bytes = 8 * SLAB
        groups = min(MAX_PANEL_GROUPS, 1 << (self.desk_bytes // group_bytes).bit_length() - 1)
        return groups * self.group_k // self.stage_k

    @property
    def weights_bytes(self) -> int:
        """Of one stage."""
        return self.method.weights.nbytes(self.columns * self.stage_k)

    @property
    def stage_bytes(self) -> int:
        return self.weights_bytes + self.atoms * self.rows * ATOM_BYTES

    @cached_property
    def stages(self) -> int:
        room = SM_SHARED_BYTES // self.resident - BLOCK_RESERVED_BYTES
        room -= self.warpgroups * self.desk_bytes
        return min(MAX_STAGES, room // (self.stage_bytes + BARRIER_BYTES))

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + BARRIER_BYTES) + self.warpgroups * self.desk_bytes

    def tiles(self, shape: Shape) -> int:
        """Those of a cluster count as one. For experts it is the most that there can be."""
        rows = shape.batches * ceil_div(shape.m, self.rows)
        if shape.is_grouped:
            rows = min(shape.m, (shape.m + shape.batches * (self.rows - 1)) // self.rows)
        return rows * ceil_div(shape.n, self.share * self.columns)

    def blocks(self, shape: Shape, sms: int) -> int:
        """Blocks that split K meet at a cluster barrier, which a waiting producer would hold up.

        So they take one tile each, while the others are persistent.
        """
        clusters = self.tiles(shape)
        if self.split == 1:
            clusters = min(clusters, sms * self.resident // self.share)
        return clusters * self.share * self.split


@cache
def candidates(method: Method) -> tuple[Tiling, ...]:
    """From kernels that stream weights past a few rows to those that keep the matrix units full."""
    # Packed weights make short stages, which spend too long at their barriers.
    deep = 2 if method.loop is Loop.PACKED else 1
    found = [
        # Two fit on a multiprocessor, so a launch can start while the one before it ends.
        *(Tiling(method, 1, 16, split=split, resident=2, atoms=2 * deep) for split in (1, 2, 4)),
        *(Tiling(method, 1, 32, split=split, resident=2, atoms=2) for split in (1, 2, 4)),
        *(Tiling(method, 1, 64, split=split, atoms=2) for split in (1, 2)),
        *(Tiling(method, 1, 128, split=split, atoms=deep) for split in (1, 2)),
        Tiling(method, 2, 128, atoms=deep),
        Tiling(method, 2, 256),
        *(Tiling(method, 2, rows, share=2) for rows in (128, 192, 256)),
    ]
    if method.loop is Loop.PACKED and method.weights.bits == 4:
        found += [replace(tiling, by_warp=True) for tiling in found if tiling.rows == 16]
    if method.joins_slabs:
        found = list(dict.fromkeys(replace(t, warpgroups=2, resident=1) for t in found))
    return tuple(t for t in found if t.stages >= MIN_STAGES and t.panel_steps)
