"""Chooses the mainloop for a problem's types and quantisation, and the layouts that it reads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum, StrEnum

from onedpy.backends.gpu.gemm.architecture import Architecture
from onedpy.execution.implementation import require
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME, Factor, Tag
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Matmul

HALVES = (DataType.f16, DataType.bf16)
FP8 = (DataType.f8_e4m3, DataType.f8_e5m2)
NIBBLES = (DataType.s4, DataType.u4)
SECTOR_BITS = 256


class MainloopKind(StrEnum):
    DIRECT = "direct"
    """The tensor cores accumulate over the whole of K."""
    PROMOTED = "promoted"
    """Each group of K is accumulated apart, then scaled and added to f32 accumulators."""
    MIXED_INPUT = "mixed_input"
    """Narrow weights are dequantised in registers to src's 16-bit type."""


class WeightsOrder(StrEnum):
    K_MAJOR = "k_major"
    N_MAJOR = "n_major"
    PACKED = "packed"
    """The weights lie in the order of the registers in which they are converted."""


class ColumnWords(IntEnum):
    """What the promoted mainloop stages for each column and group. Each includes those before."""

    NONE = 0
    SCALE = 1
    ZERO_POINT = 2
    EXCESS = 3
    """A zero point beyond the weights' own range has an excess, which is multiplied apart."""


@dataclass(frozen=True)
class Mainloop:
    """How a kernel multiplies and accumulates, whatever its tiling."""

    arch: Architecture
    kind: MainloopKind
    src: DataType
    """The type in which the kernel reads src. A src of another type is converted first."""
    weights: DataType
    """The type in which the kernel reads the weights, which may likewise be converted first."""
    group_size: int = 0
    """Scales and zero points change only at multiples of this along K. It is 0 without them."""
    row_scales: bool = False
    """Whether the promoted mainloop stages a scale for each row and group."""
    row_zero_points: bool = False
    """Whether the promoted mainloop stages src's zero points, and sums the weights for them."""
    column_words: ColumnWords = ColumnWords.NONE
    block_scales: bool = False
    """Whether one weights scale covers two warpgroup tiles by a swizzle atom, or more."""
    column_sums: bool = False
    """Whether the direct mainloop sums the weights along K, to correct for src's zero points."""
    row_sums: bool = False
    """Whether the direct mainloop sums src along K, to correct for the weights' zero points."""
    dst_group: int = 0
    """The columns that share a dynamic scale of dst, which one or two warpgroups must cover."""
    order: WeightsOrder = WeightsOrder.K_MAJOR
    """The order in which the kernel reads the weights."""
    has_pixels: bool = False
    """Whether the GEMM is a convolution's, for which there are other tilings."""

    @property
    def swizzle_k(self) -> int:
        """The elements of K in one swizzle atom of src."""
        return self.arch.swizzle_bytes * 8 // self.src.bits

    @property
    def mma_k(self) -> int:
        """The elements of K that one MMA instruction consumes."""
        return self.arch.mma_k_bytes * 8 // self.src.bits

    @property
    def widens(self) -> bool:
        """Whether 4-bit integer weights are widened in registers to src's 8 bits."""
        return self.weights.bits < self.src.bits == 8

    @property
    def converts_weights(self) -> bool:
        """Whether the weights become another type in registers, which is fastest if packed."""
        return self.kind is MainloopKind.MIXED_INPUT or self.widens

    @property
    def subtracts_zero_points(self) -> bool:
        """Whether the promoted mainloop takes the weights' zero points off each group."""
        return self.column_words >= ColumnWords.ZERO_POINT

    @property
    def mma_weights(self) -> DataType:
        """The type in which the weights reach the tensor cores."""
        if self.kind is MainloopKind.MIXED_INPUT:
            return self.src
        if self.widens or self.subtracts_zero_points:
            return DataType.s8 if self.src.is_integer else DataType.f8_e4m3
        return self.weights

    def src_layout(self, dims: tuple[int, ...]) -> MemoryDesc:
        return _k_major(dims, self.src)

    def weights_layout(self, dims: tuple[int, ...]) -> MemoryDesc:
        """The weights' best layout, which is the same for every M and every tiling."""
        if self.converts_weights:
            return self.arch.packed_weights_layout(dims, self.weights, self.src)
        return _k_major((*dims[:-2], dims[-1], dims[-2]), self.weights).mT


def select_mainloop(arch: Architecture, problem: Matmul) -> Mainloop:
    """Raises Decline for types and quantisation that the tensor cores cannot take."""
    src, weights = problem.inputs
    group_size = math.gcd(_group(-1, src.scales, src.zero_points), _weights_k_group(weights))
    if src.dtype.is_integer and weights.dtype.is_integer:
        return _integer(arch, problem, group_size)
    require(not src.dtype.is_integer, "src is an integer and weights are not")
    require(max(src.dtype.bits, weights.dtype.bits) <= 16, "an input is wider than 16 bits")
    require(not src.zero_points, "src is a float with zero points")
    require(weights.dtype.is_integer or not weights.zero_points, "float weights have zero points")
    if weights.dtype in HALVES:
        require(src.dtype is weights.dtype, "weights are 16-bit floats and src is another type")
        promotes = bool(group_size)
    elif src.dtype in FP8 and weights.dtype in NIBBLES and group_size % arch.mma_k_bytes == 0:
        promotes = True
    else:
        # fp8 whose groups divide a swizzle atom, as MXFP8's do, becomes bf16 where that is exact.
        prefers_bf16 = group_size % arch.swizzle_bytes and _fits_bf16(src) and _fits_bf16(weights)
        if prefers_bf16 or not (src.dtype in FP8 and weights.dtype in FP8):
            return _mixed_input(arch, problem)
        promotes = bool(group_size) or not problem.attr.is_relaxed
    if promotes:
        return _promoted(arch, problem, src.dtype, weights.dtype, group_size)
    return Mainloop(arch, MainloopKind.DIRECT, src.dtype, weights.dtype)


def _integer(arch: Architecture, problem: Matmul, group_size: int) -> Mainloop:
    src, weights = (DataType.s8 if t.dtype.min else DataType.u8 for t in problem.inputs)
    src_zeros, weights_zeros = (bool(t.zero_points) for t in problem.inputs)
    if problem.weights.dtype in NIBBLES:
        weights = problem.weights.dtype
    if group_size:
        require(not problem.is_integer, "zero points vary along K, and the sums must be exact")
        step = math.gcd(group_size, arch.swizzle_bytes)
        ends_evenly = problem.k != RUNTIME and problem.k % step == 0
        has_both = src_zeros and weights_zeros
        require(ends_evenly or not has_both, "both inputs have zero points, and a short last group")
        return _promoted(arch, problem, src, weights, group_size)
    require(problem.fits_s32, "K is so long that a sum could overflow s32")
    kind = MainloopKind.DIRECT
    return Mainloop(arch, kind, src, weights, column_sums=src_zeros, row_sums=weights_zeros)


def _promoted(
    arch: Architecture, problem: Matmul, src: DataType, weights: DataType, group_size: int
) -> Mainloop:
    group_n, tile_n = _group(-1, problem.weights.scales), arch.warpgroup_tile_n
    has_whole_atoms = bool(group_size) and group_size * src.bits % (8 * arch.swizzle_bytes) == 0
    if zeros := problem.weights.zero_points:
        group_size = group_size or _any_group(arch)
        is_in_range = weights in NIBBLES and zeros.dtype is weights
        column_words = ColumnWords.ZERO_POINT if is_in_range else ColumnWords.EXCESS
        # An excess of 0 would turn an infinite src into NaN.
        require(is_in_range or src is not DataType.f8_e5m2, "src is e5m2, with wide zero points")
    else:
        by_column = group_size and (weights in NIBBLES or group_n % tile_n)
        column_words = ColumnWords.SCALE if by_column else ColumnWords.NONE
    mainloop = Mainloop(
        arch,
        MainloopKind.PROMOTED,
        src,
        weights,
        group_size,
        row_scales=bool(problem.src.scales or (group_size and not column_words)),
        row_zero_points=bool(problem.src.zero_points),
        column_words=column_words,
        block_scales=has_whole_atoms and not column_words and group_n % (2 * tile_n) == 0,
    )
    mma_k = mainloop.mma_k
    require(group_size % mma_k == 0, f"groups along K are not multiples of {mma_k}")
    return mainloop


def _mixed_input(arch: Architecture, problem: Matmul) -> Mainloop:
    src, weights = problem.inputs
    src_type = src.dtype
    if not (src.dtype in HALVES and src.is_bare):
        require(_fits_bf16(src), "src has scales along K that bf16 cannot absorb exactly")
        require(_fits_bf16(weights), "dequantised weights are not exact in bf16")
        src_type = DataType.bf16
    group_size = _weights_k_group(weights)
    if not (group_size or weights.is_bare):
        group_size = _any_group(arch)
    mainloop = Mainloop(arch, MainloopKind.MIXED_INPUT, src_type, weights.dtype, group_size)
    mma_k = mainloop.mma_k
    require(group_size % mma_k == 0, f"groups along K are not multiples of {mma_k}")
    return mainloop


def _any_group(arch: Architecture) -> int:
    """A group's length where nothing varies along K, so that any multiple of a k-tile will do."""
    return 4 * arch.swizzle_bytes


def _k_major(dims: tuple[int, ...], dtype: DataType) -> MemoryDesc:
    """A row-major layout whose last dim is padded with zeros to whole 32-byte sectors."""
    sector = SECTOR_BITS // dtype.bits
    padding = (Factor(sector, 1),) if dims[-1] % sector or dims[-1] < 0 else ()
    return MemoryDesc(
        dims, dtype, Tag(tuple(range(len(dims))), ((),) * (len(dims) - 1) + (padding,))
    )


def _group(axis: int, *operands: Operand | None) -> int:
    """The length along an axis over which all the operands are constant, or 0 if none varies."""
    return math.gcd(*(o.group(axis) for o in operands if o and o.varies(axis)))


def _weights_k_group(weights: Quantized) -> int:
    return _group(-2, weights.scales, weights.zero_points)


def _fits_bf16(tensor: Quantized) -> bool:
    """Whether every dequantised value has few enough digits to be a bf16."""
    scales = tensor.scales
    extra = scales.dtype.digits if scales and scales.dtype is not DataType.e8m0 else 0
    return not tensor.zero_points and tensor.dtype.digits + extra <= DataType.bf16.digits
