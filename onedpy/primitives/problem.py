"""Lowered problems: what implementations see, and how they hand work to one another."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import ClassVar, NamedTuple, Self

from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Tag
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.attr import Attr
from onedpy.primitives.epilogue import Correction, Stage
from onedpy.primitives.formulas import DynamicRange
from onedpy.primitives.geometry import Window
from onedpy.primitives.operand import Operand, Quantized, flipped


class Arithmetic(Enum):
    """The type that the epilogue computes in."""

    INTEGER = "int64"
    """For integer tensors with no scales or stages: the result is exact, and then saturated."""
    SINGLE = "float32"
    DOUBLE = "float64"

    @property
    def inexact(self) -> Arithmetic:
        """The arithmetic of a formula that integers cannot compute."""
        return Arithmetic.SINGLE if self is Arithmetic.INTEGER else self

    @property
    def exact_type(self) -> DataType:
        """The type in which values wait between two kernels, without being rounded."""
        return DataType.s32 if self is Arithmetic.INTEGER else DataType.of(self.value)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Values pass through `stages`, are quantised for `dst`, and converted once.

    Every operand has dst's rank. An operand of a stage may be dst itself, element for element.
    """

    kind: ClassVar[str]
    """The family of kernels that runs it, under which an engine lists its implementations."""

    src: Quantized
    dst: Quantized
    stages: tuple[Stage, ...] = ()
    dynamic: bool = False
    """Whether dst's scales and zero points are to be computed from the values, and stored."""
    offsets: Operand | None = None
    """For experts: a 1-D s32 tensor of the row at which each expert ends.

    Kernels clamp the values to be non-decreasing and within the rows. Rows from the last end on are
    left as they are, in dst and in its dynamic scales.
    """

    @property
    def inputs(self) -> tuple[Quantized, ...]:
        return (self.src,)

    @property
    def epilogue(self) -> tuple[Stage, ...]:
        """The stages, then dst's quantisation."""
        return self.stages + epilogue.quantization(self.dst)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.dst.operands if self.dynamic else (self.dst.data,)

    @property
    def dynamic_range(self) -> DynamicRange:
        assert self.dynamic and self.dst.scales
        return DynamicRange(self.dst.dtype, self.dst.scales.dtype, bool(self.dst.zero_points))

    @property
    def operands(self) -> tuple[Operand, ...]:
        tensors = (operand for t in (*self.inputs, self.dst) for operand in t.operands)
        offsets = (self.offsets,) if self.offsets else ()
        return tuple(dict.fromkeys((*tensors, *epilogue.operands(self.stages), *offsets)))

    @property
    def is_runtime(self) -> bool:
        """Whether any operand has a runtime dim, as only a declared problem can."""
        return any(operand.desc.is_runtime for operand in self.operands)

    @property
    def arithmetic(self) -> Arithmetic:
        tensors = (*self.inputs, self.dst)
        if any(t.dtype is DataType.f64 for t in tensors):
            return Arithmetic.DOUBLE
        if not self.stages and all(t.is_integer for t in tensors):
            return Arithmetic.INTEGER
        return Arithmetic.SINGLE

    @property
    def is_copy(self) -> bool:
        """Whether elements only move, and keep their bits."""
        return False

    @property
    def writes_rows(self) -> bool:
        """Whether dst is plain rows of whole bytes, with no scales to compute."""
        return self.dst.data.has_plain_rows and self.dst.dtype.bits >= 8 and not self.dynamic

    def through_rows(
        self, scratch: Scratchpad, layout: Tag | None = None
    ) -> tuple[Self, Elementwise]:
        """Split into a problem that writes plain rows in scratch, and a reorder from there to dst.

        The first quantises, unless the scales are dynamic. Either way a value is rounded once.
        `layout` can make the rows run along another dim than the last.
        """
        dst = self.dst
        if self.dynamic or dst.dtype is DataType.f4_e2m1:
            dtype = DataType.f64 if self.arithmetic is Arithmetic.DOUBLE else DataType.f32
        else:  # Saturating to s8 first does not change a 4-bit integer result.
            dtype = dst.dtype if dst.dtype.bits >= 8 else DataType.s8
        rows = Operand.book(scratch, "dst", MemoryDesc(dst.desc.dims, dtype, layout))
        if self.dynamic:
            first, last = Quantized(rows), dst
        else:
            first, last = replace(dst, data=rows), Quantized(dst.data)
        rest = Elementwise(
            src=Quantized(rows), dst=last, dynamic=self.dynamic, offsets=self.offsets
        )
        return replace(self, dst=first, dynamic=False), rest


@dataclass(frozen=True, kw_only=True)
class Elementwise(Problem):
    """dst = epilogue(dequantised src): a reorder, an eltwise, or the second half of a matmul.

    src may be dst itself, element for element.
    """

    kind: ClassVar[str] = "elementwise"

    correction: Correction | None = None
    """The zero-point compensation, which is applied first, if src holds a matmul's integer sums."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return super().operands + (self.correction.operands if self.correction else ())

    @property
    def is_copy(self) -> bool:
        changes = self.epilogue or self.correction or not self.src.is_bare
        return self.src.dtype is self.dst.dtype and not changes


class Unfolding(NamedTuple):
    """The image whose windows are the rows of a matmul's src. Its batch dim counts the groups."""

    image: Operand
    """It is [N, C, *spatial] with the channels last, and each pixel is aligned to 16 bytes."""
    window: Window
    channels: int
    """The length of one tap along K. Channels beyond the image's are zeros."""


@dataclass(frozen=True, kw_only=True)
class Matmul(Problem):
    """dst = epilogue(dequantised src @ dequantised weights), with batch dims that broadcast.

    Scales that do not vary along K are the first stages, so `src.scales` and `weights.scales` are
    those that do. With `offsets`, src and dst are [1, rows, ·] and weights are [G, K, N]: batch g
    computes only its own rows, and operands such as the bias [G, 1, N] are indexed by it.
    """

    kind: ClassVar[str] = "matmul"

    weights: Quantized
    attr: Attr = field(default_factory=Attr)
    """Only its modes matter here: its scales, zero points and post-ops are already lowered."""
    src_rows: Operand | None = None
    """The row of src that each row of dst is computed from. Only a `GatheringMatmul` meets this."""
    unfolding: Unfolding | None = None
    """Where src really is. Only a `TensorCoreMatmul` meets this, and `correction`."""
    correction: Correction | None = None
    """Zero-point compensation from sums that are given, which comes before the stages."""
    has_pixels: bool = False
    """Whether it stands for a convolution, whose rows are many and whose K and N are short."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        corrections = self.correction.operands if self.correction else ()
        return *super().operands, *filter(None, [self.src_rows]), *corrections

    @property
    def inputs(self) -> tuple[Quantized, ...]:
        return self.src, self.weights

    @property
    def m(self) -> int:
        return self.dst.desc.dims[-2]

    @property
    def n(self) -> int:
        return self.dst.desc.dims[-1]

    @property
    def k(self) -> int:
        return self.src.desc.dims[-1]

    @property
    def batch(self) -> tuple[int, ...]:
        return (self.weights if self.offsets else self.dst).desc.dims[:-2]

    @property
    def is_integer(self) -> bool:
        """Whether the sums are of integers, and so must be exact."""
        return all(t.is_integer for t in self.inputs)

    @property
    def fits_s32(self) -> bool:
        """Whether no sum of products of the stored integers can overflow 32 bits."""
        src, weights = (t.dtype.magnitude for t in self.inputs)
        return self.k * src * weights < 2**31

    @property
    def centred_fits_s32(self) -> bool:
        """Whether no sum of products of the integers, less their zero points, can overflow s32."""
        return self.k * self.src.largest_centred * self.weights.largest_centred < 2**31

    def transposed(self) -> Matmul:
        """The same problem as dstᵀ = weightsᵀ @ srcᵀ. Not for experts."""
        src, weights, dst, *stages = map(flipped, (*self.inputs, self.dst, *self.stages))
        return replace(self, src=weights, weights=src, dst=dst, stages=tuple(stages))

    def finish(self, sums: Operand, correction: Correction | None = None) -> Elementwise:
        """The epilogue as a separate pass over `sums`, the unrounded product. Not for experts."""
        return Elementwise(
            src=Quantized(sums),
            dst=self.dst,
            stages=self.stages,
            dynamic=self.dynamic,
            correction=correction,
        )
