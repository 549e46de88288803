"""A tiling: how a kernel divides a GEMM among blocks and warpgroups, and its shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from onedpy.backends.gpu.gemm.architecture import Architecture
from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind
from onedpy.concurrency import cached_property
from onedpy.memory.layout import ceil_div, round_up
from onedpy.symbolic import smallest

WARPGROUP_WARPS = 4
WORD_BYTES = 4
ROW_PADDING = 4
"""The spare words in each row of an epilogue buffer, which avoid bank conflicts."""
MIN_BUFFER_ROWS = 16
MIN_SCALE_BYTES = 16 << 10
"""The least that a block's epilogue buffers hold together, if the mainloop stages scales there."""
MAX_SCALE_GROUPS = 32
"""The most groups of K whose scales are staged at once."""
MAX_SCALE_K = 2048
"""To stage the scales of more of K than this would only delay the mixed-input mainloop's start."""
FULL_WAVE = 7 / 8
"""A grid that has a block for this fraction of the SMs counts as one full wave."""
MAX_GATHERED_ROWS = 32
"""The tallest tile that gathers its rows. For more, a launch of its own costs less."""


class GemmShape(NamedTuple):
    """The sizes that a problem's cost depends on. In a grouped GEMM, `m` covers all experts."""

    m: int
    n: int
    k: int
    batches: int = 1
    is_grouped: bool = False


@dataclass(frozen=True)
class Tiling:
    """One kernel's configuration. A block computes `block_m` by `block_n`, `block_k` at a time."""

    mainloop: Mainloop
    warpgroups: int
    """The consumer warpgroups of a block. They lie side by side along N, unless it is sliced."""
    block_m: int
    multicast: int = 1
    """The blocks of a cluster that lie side by side along N, and share each load of src."""
    split_k: int = 1
    """The blocks of a cluster that each accumulate a part of K for the same tile."""
    blocks_per_sm: int = 1
    swizzle_atoms: int = 1
    """The length of a k-tile, in swizzle atoms."""
    uses_mma_sync: bool = False
    """Whether a family that has `wgmma` uses `mma.sync` instead."""
    sliced_k: bool = False
    """Whether the warpgroups all compute the same columns, each from a slice of every k-tile."""
    variable_m: bool = False
    """Whether a tile's height is chosen at run time, up to `block_m`, to balance the blocks."""
    blockwise: bool = False
    """Whether the promoted mainloop is the variant with one weights scale for a whole tile."""
    tiles_per_warpgroup: int = 1
    """The warpgroup tiles that each warpgroup computes, from the same fragments of src."""
    warps: int = WARPGROUP_WARPS
    """The warps of a warpgroup. mma.sync lets it have fewer, and its tiles are then narrower."""
    sliced_m: bool = False
    """Whether the warpgroups all compute the same columns, each for a slice of the rows."""
    scales_accumulators: bool = False
    """Whether the mixed-input mainloop may scale a group's sums, rather than its weights."""

    def __str__(self) -> str:
        options = {
            f"multicast={self.multicast}": self.multicast > 1,
            f"split_k={self.split_k}": self.split_k > 1,
            f"sliced_k={self.k_slices}": self.sliced_k,
            f"sliced_m={self.m_slices}": self.sliced_m,
            f"warps={self.warps}": self.warps != WARPGROUP_WARPS,
            f"blocks_per_sm={self.blocks_per_sm}": self.blocks_per_sm > 1,
            f"tiles_per_warpgroup={self.tiles_per_warpgroup}": self.tiles_per_warpgroup > 1,
            "mma_sync": self.uses_mma_sync,
            "scales_accumulators": self.scales_accumulators and not self.uses_mma_sync,
            "variable_m": self.variable_m,
            "blockwise": self.blockwise,
        }
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return " ".join([tile, *(option for option, is_set in options.items() if is_set)])

    @cached_property
    def arch(self) -> Architecture:
        return self.mainloop.arch

    @cached_property
    def mainloop_variant(self) -> str:
        """The mainloop's kind, or the name of the specialisation of it that this tiling runs."""
        mainloop = self.mainloop
        name: str = mainloop.kind
        if self.scales_accumulators:
            name = "scales_accumulators"
        elif self.blockwise:
            name = "blockwise"
        elif mainloop.kind is MainloopKind.PROMOTED and mainloop.group_size:
            name = "scaled" if mainloop.row_scales else "scaled_columns"
        return f"{name} x{self.tiles_per_warpgroup}" if self.tiles_per_warpgroup > 1 else name

    @property
    def is_batch_invariant(self) -> bool:
        """Whether floats are added, and so rounded, as in every other tiling that is."""
        return self.split_k == 1 and not (self.scales_accumulators or self.sliced_k)

    @property
    def can_gather(self) -> bool:
        """Whether the producer can load each row of src from a place of its own."""
        return self.block_m <= MAX_GATHERED_ROWS

    @property
    def overlaps_epilogue(self) -> bool:
        """Whether a block may store one tile while it multiplies the next."""
        return self.mainloop.kind is MainloopKind.DIRECT and self.split_k == 1

    # The shape of a tile.

    @property
    def k_slices(self) -> int:
        return self.warpgroups if self.sliced_k else 1

    @property
    def m_slices(self) -> int:
        return self.warpgroups if self.sliced_m else 1

    @property
    def warpgroup_m(self) -> int:
        return self.block_m // self.m_slices

    @cached_property
    def warpgroup_n(self) -> int:
        return self.arch.warpgroup_tile_n * self.warps // WARPGROUP_WARPS

    @property
    def warpgroup_tiles(self) -> int:
        """The warpgroup tiles that lie side by side in a block's tile."""
        return self.warpgroups // (self.k_slices * self.m_slices) * self.tiles_per_warpgroup

    @cached_property
    def block_n(self) -> int:
        return self.warpgroup_tiles * self.warpgroup_n

    @cached_property
    def block_k(self) -> int:
        return self.swizzle_atoms * self.mainloop.swizzle_k

    @property
    def warpgroup_k(self) -> int:
        """The part of a k-tile that one warpgroup multiplies."""
        return self.block_k // self.k_slices

    @cached_property
    def group_k(self) -> int:
        """The length of K that has one set of scales, or one partial accumulator."""
        is_mixed = self.mainloop.kind is MainloopKind.MIXED_INPUT
        longest = self.warpgroup_k if is_mixed else self.mainloop.swizzle_k
        return math.gcd(self.mainloop.group_size, longest)

    @property
    def max_subtile_rows(self) -> int:
        """The most rows that the epilogue may take at a time."""
        return min(self.block_m, 64 if self.blocks_per_sm == 1 else 32)

    # Shared memory holds the pipeline's stages and an epilogue buffer for each warpgroup.

    @property
    def subtile_bytes(self) -> int:
        """The room that one subtile of accumulators takes, with its sums for zero points."""
        rows = max(self.max_subtile_rows, MIN_BUFFER_ROWS)
        rows += self.mainloop.column_sums + self.mainloop.row_sums
        return rows * (self.warpgroup_n + ROW_PADDING) * WORD_BYTES

    @cached_property
    def epilogue_buffer_bytes(self) -> int:
        """The size of one warpgroup's buffer, which holds scales until the epilogue begins."""
        stages_scales = bool(self.mainloop.group_size) and not self.blockwise
        return max(self.subtile_bytes, stages_scales * MIN_SCALE_BYTES // self.warpgroups)

    @property
    def scale_buffer_bytes(self) -> int:
        """The room for the staged scales of one warpgroup tile."""
        return self.epilogue_buffer_bytes

    @property
    def buffer_bytes(self) -> int:
        """The shared memory that the block needs beside its stages."""
        return self.warpgroups * self.epilogue_buffer_bytes

    @cached_property
    def scale_k_tiles(self) -> int:
        """The k-tiles whose scales are staged at once: a power of two, or 0 if none fits."""
        mainloop, columns = self.mainloop, self.warpgroup_n
        if not mainloop.group_size:
            return 1
        if mainloop.kind is MainloopKind.MIXED_INPUT:
            group_words = 2 * columns  # Each column has a scale and a zero point.
            # The next scales wait in registers, of which `variable_m` leaves few to spare.
            most = min(MAX_SCALE_GROUPS // (1 + self.variable_m), MAX_SCALE_K // self.group_k)
        else:
            group_words = self.warpgroup_m * (mainloop.row_scales + mainloop.row_zero_points)
            group_words += columns * mainloop.column_words + ROW_PADDING
            most = MAX_SCALE_GROUPS
        fitting = self.scale_buffer_bytes // (group_words * WORD_BYTES)
        groups = min(most, 1 << fitting.bit_length() - 1)
        return groups * self.group_k // self.warpgroup_k

    @cached_property
    def stage_weights_bytes(self) -> int:
        return self.mainloop.weights.nbytes(self.block_n * self.block_k)

    @property
    def k_tile_bytes(self) -> int:
        src_bytes = self.swizzle_atoms * self.block_m * self.arch.swizzle_bytes
        return self.stage_weights_bytes + src_bytes

    @property
    def stage_bytes(self) -> int:
        """The size of one pipeline stage, with its barriers."""
        return self.k_tile_bytes + self.arch.barrier_bytes

    @cached_property
    def stages(self) -> int:
        arch = self.arch
        room = arch.shared_bytes_per_sm // self.blocks_per_sm - arch.reserved_shared_bytes
        return min(arch.max_stages, (room - self.buffer_bytes) // self.stage_bytes)

    @property
    def stages_in_flight(self) -> int:
        """The stages whose loads may be under way at once."""
        return self.stages

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.buffer_bytes

    @property
    def fits(self) -> bool:
        """Whether shared memory holds enough stages, and the scales of a whole k-tile."""
        return self.stages >= self.arch.min_stages and self.scale_k_tiles > 0

    # The grid for a given shape.

    def rows_per_load(self, shape: GemmShape) -> int:
        """The rows of src that one load brings into a stage.

        Rows that are out of bounds load more slowly than real ones, so tiles divide M evenly. The
        rest of a stage is left unfilled, and reaches only accumulators that are never stored.
        """
        if self.variable_m:
            return self.arch.block_m_step
        tiles = 1 if shape.is_grouped else ceil_div(shape.m, self.block_m)
        rows = smallest(ceil_div(shape.m, tiles), self.block_m)
        if self.multicast == 1:
            return rows
        return round_up(ceil_div(rows, self.multicast), self.arch.swizzle_rows)

    def cluster_tiles(self, shape: GemmShape) -> int:
        """The tiles, with a cluster's counted as one. For a grouped GEMM it is an upper bound."""
        m, batches, block_m = shape.m, shape.batches, self.block_m
        m_tiles = batches * ceil_div(m, block_m)
        if shape.is_grouped:
            m_tiles = smallest(m, (m + batches * (block_m - 1)) // block_m)
        return m_tiles * ceil_div(shape.n, self.multicast * self.block_n)

    def blocks(self, shape: GemmShape, sms: int) -> int:
        """The size of the grid. Blocks are persistent, except with split-K.

        Split-K reduces behind a cluster barrier, which a producer that ran ahead would hold up.
        """
        clusters = self.cluster_tiles(shape)
        if self.variable_m:  # The kernel divides tiles among any blocks that would be idle.
            clusters *= self.block_m // self.arch.block_m_step
        if self.split_k == 1:
            clusters = smallest(clusters, sms * self.blocks_per_sm // self.multicast)
        return clusters * self.multicast * self.split_k

    def early_pdl_trigger(self, shape: GemmShape, sms: int) -> bool:
        """Whether the next kernel may launch, by programmatic dependent launch, while this runs.

        Its blocks go wherever there is room, so they crowd onto a few SMs unless all have the same.
        """
        return self.blocks_per_sm > 1 and FULL_WAVE * sms <= self.blocks(shape, sms) <= sms
