"""What the GEMM planner needs to know about a GPU and about the kernels that are written for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives.geometry import Window

if TYPE_CHECKING:
    from onedpy.backends.gpu.gemm.mainloop import Mainloop
    from onedpy.backends.gpu.gemm.tiling import Tiling

CHUNK_BYTES = 16
"""The kernels read src and the weights in aligned chunks of this size."""


class MmaCost(NamedTuple):
    """The cycles that one MMA instruction costs a mainloop."""

    per_row: float
    fixed: float
    stall: float
    """The extra time that the issuing warpgroup waits, while others may use the tensor cores."""


@dataclass(frozen=True, kw_only=True)
class CostParameters:
    """The coefficients of the cost model. Times are in cycles, and bandwidths in bytes a cycle."""

    mma: Mapping[str, MmaCost]
    """The cost of an MMA in each variant of the mainloop, by `Tiling.mainloop_variant`."""
    dequantize_8_bit: float
    """What 8-bit weights add to each MMA of the mixed-input mainloop."""
    dequantize_e2m1: float
    """What e2m1 weights add to each MMA of the mixed-input mainloop."""
    widen_to_s8: float
    """What 4-bit weights add to each MMA of an integer src."""
    widen_to_fp8: float
    """What 4-bit weights add to each MMA of an fp8 src."""
    widen_fp8_src: float
    """What each row adds to each MMA, if the tensor cores take an fp8 src only as f16."""
    promotion: float
    """The cost, for each row and group, of each instruction that an accumulator's scaling takes."""
    group_scales: float
    """Divided by a group's length, what scales add to each MMA of the mixed-input mainloop."""
    variable_m: float
    """What choosing the tile's height at run time adds to each MMA."""
    k_tile: float
    """The fixed cost of one iteration of the mainloop."""
    load_latency: float
    """The time from requesting a pipeline stage to having it in shared memory."""

    dram_bandwidth: float
    reread: float
    """The share of the weights that a second tile along M fetches from memory again."""
    l2_bandwidth: float
    sm_bandwidth: float
    """The rate at which one SM can fill its shared memory."""
    epilogue_throughput: float
    """The elements of dst that a block finishes in a cycle."""

    prologue: float
    multicast_prologue: float
    """What a multicast cluster adds to the kernel's prologue."""
    tile: float
    """The fixed cost of each output tile."""
    warp: float
    """What it costs an SM to start a warp, if blocks are not persistent."""
    sliced_k: float
    """What each further slice of K adds to an output tile."""
    split_k: float
    """What each block of a split-K reduction adds to an output tile."""
    split_k_per_row: float
    """What each block of a split-K reduction adds for each row of the tile."""
    early_pdl_trigger: float
    """What a grid saves if it lets the next one launch early."""

    large_cluster_occupancy: float
    """The fraction of the SMs that clusters of more than two blocks can use."""
    overlap_norm: float
    """Bottlenecks overlap imperfectly, so their times are combined by the p-norm with this p."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture(ABC):
    """A GPU's limits and rates, and the tilings and layouts that its GEMM kernels implement."""

    shared_bytes_per_sm: int
    reserved_shared_bytes: int
    """The shared memory that the driver takes for each resident block."""
    barrier_bytes: int
    """The shared memory that the barriers of one pipeline stage take."""
    min_stages: int
    max_stages: int

    warpgroup_tile_n: int
    """The columns of dst that a warpgroup of four warps computes."""
    mma_k_bytes: int
    """The bytes of each row of src that one MMA instruction consumes."""
    swizzle_bytes: int
    """The width of a swizzle atom, which is the unit of K in shared memory."""
    swizzle_rows: int
    """The height of a swizzle atom."""
    block_m_step: int
    """The height of a tile with `variable_m` is a multiple of this."""

    stores_blocked: bool
    """Whether the kernels can store a blocked dst, and zero its padding."""

    max_dim: int
    """The largest M, N or K that the kernels can index."""
    max_tiles: int
    """The most tiles that the kernels can count."""

    costs: CostParameters

    @abstractmethod
    def tilings(self, mainloop: Mainloop) -> Iterable[Tiling]:
        """The tilings that the kernels implement. The planner drops those that do not fit."""

    @abstractmethod
    def can_load(self, desc: MemoryDesc) -> bool:
        """Whether the kernels can read a tensor in place, along its last dim."""

    @abstractmethod
    def can_unfold(self, window: Window) -> bool:
        """Whether the kernels can read such windows from an image, as the rows of src."""

    @abstractmethod
    def packed_weights_layout(
        self, dims: tuple[int, ...], dtype: DataType, src: DataType
    ) -> MemoryDesc:
        """The layout of weights that a mainloop converts in registers, to multiply `src`."""
