"""The lowered problems in which each output is made from a window of src."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Tag
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import BinaryStage, Load, value
from onedpy.primitives.filters import Convolution
from onedpy.primitives.formulas import Math, Value
from onedpy.primitives.geometry import Slide, along
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Elementwise, Problem
from onedpy.primitives.rows import Reduction
from onedpy.primitives.taps import Extents, Grouped, Sliding, Taps

CHANNELS = 1
"""The dim of an image that holds its channels."""
LEAST_INTEGER = -(2**62)
"""What stands for −∞ where the arithmetic is in integers."""
USUAL_BETA = 0.75
"""LRN's power in AlexNet and GoogLeNet, which square roots give at a fraction of `pow`'s cost."""


class WindowMath(Math, Protocol):
    def maximum(self, a: Value, b: Value) -> Value:
        """The larger value, or NaN if either is."""

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        """a × b + c, which need be rounded only once."""


@dataclass(frozen=True, kw_only=True)
class Windows(Problem):
    """dst = epilogue(`finish` of a total, into which `add` has taken each tap that is in src).

    An output's taps are every combination of its taps along the dims. A tap's factor is the product
    of their weights, or else comes from the tensor `weights`.
    """

    kind: ClassVar[str] = "windows"

    taps: tuple[Taps | None, ...]
    """The rule of each dim. With None, an output reads src at its own coordinate."""
    weights: Quantized | None = None
    """It is indexed by the output's channel, and then by the tap along each dim but the batch."""
    reversing_scales: Operand | None = None
    """Where these are negative, src's integers have their bits inverted before any comparison."""
    batch_invariant: bool = False
    """Whether the order of a window's sums must not depend on the number of images."""

    @property
    def inputs(self) -> tuple[Quantized, ...]:
        return (self.src, self.weights) if self.weights else (self.src,)

    @property
    def selects(self) -> bool:
        """Whether the total is the largest of the taps, and not a sum."""
        return False

    @property
    def keeps_integers(self) -> bool:
        """Whether integers give a total that is an integer."""
        return self.selects

    @property
    def window_size(self) -> int:
        """The taps of one output, with those that lie outside src."""
        rules = ((d, rule) for d, rule in enumerate(self.taps) if rule)
        size: int = math.prod(rule.count(self.extents(d)) for d, rule in rules)
        return size

    @property
    def needs_count(self) -> bool:
        """Whether `finish` reads the number of taps."""
        return False

    @property
    def run_dim(self) -> int | None:
        """The last dim along which a window slides, where neighbouring outputs share their taps."""
        sliding = (d for d, rule in enumerate(self.taps) if isinstance(rule, Sliding))
        return max(sliding, default=None)

    @property
    def lane_dim(self) -> int:
        """A dim along which outputs have the same taps: if it can be, src's contiguous one."""
        if self.weights or not self.taps[CHANNELS]:
            return CHANNELS
        fastest, last = contiguous_dim(self.src.desc), len(self.taps) - 1
        return fastest if fastest != CHANNELS else last if last != CHANNELS else 0

    @property
    def arithmetic(self) -> Arithmetic:
        return super().arithmetic if self.selects or self.weights else super().arithmetic.inexact

    @property
    def is_copy(self) -> bool:
        """A selection among bare integers only moves them. One among floats may change a NaN."""
        is_bare = self.src.is_bare and not (self.epilogue or self.needs_count)
        is_kept = self.src.dtype.is_integer and self.src.dtype is self.dst.dtype
        return self.selects and is_bare and is_kept

    @property
    def total_type(self) -> DataType:
        """The type that taps are dequantised to, and totalled in."""
        real = DataType.f64 if self.arithmetic is Arithmetic.DOUBLE else DataType.f32
        if not (self.keeps_integers and all(tensor.is_integer for tensor in self.inputs)):
            return real
        if self.selects and self.src.is_bare:
            return DataType.s32
        terms = 1 if self.selects else self.window_size
        if terms * math.prod(tensor.largest_centred for tensor in self.inputs) < 2**31:
            return DataType.s32
        # Zero points may be of s32, but are in practice within the range of the data. A short sum
        # is then exact in the type that it would be converted to anyway.
        usual = terms * math.prod(tensor.dtype.max - tensor.dtype.min for tensor in self.inputs)
        is_short = self.arithmetic is not Arithmetic.INTEGER and usual <= 2**real.digits
        return real if is_short else DataType.s64

    def identity(self, dtype: DataType) -> float:
        """The total of no taps."""
        if not self.selects:
            return 0
        return max(int(dtype.min), LEAST_INTEGER) if dtype.is_integer else -math.inf

    def extents(self, dim: int) -> Extents:
        """The sizes that a dim's rule is given."""
        return Extents(self.src.desc.dims[dim], self.dst.desc.dims[dim])

    def term(self, x: Value) -> Value:
        return x

    def add(self, m: WindowMath, total: Value, term: Value, factor: Value | None) -> Value:
        if self.selects:
            return m.maximum(total, term)
        return total + term if factor is None else m.multiply_add(term, factor, total)

    def finish(self, m: Math, total: Value, count: Value, load: Load) -> Value:
        """The result, where `count` of the taps were in src. `load` reads at the output's index."""
        return total

    def with_scales_last(self) -> Self:
        """The same problem, with src's integers dequantised after the window if they can be."""
        return self

    def as_reduction(self) -> Reduction | None:
        """The same problem as a reduction, if its one window is the whole image."""
        return None

    def through_rows(
        self, scratch: Scratchpad, layout: Tag | None = None
    ) -> tuple[Self, Elementwise]:
        """By default the rows run along the dim that is contiguous in src."""
        like_src = along(contiguous_dim(self.src.desc), self.dst.desc.dims, self.dst.dtype).tag
        return super().through_rows(scratch, layout or like_src)


@dataclass(frozen=True, kw_only=True)
class Pooling(Windows):
    """The largest of a window's taps, which is NaN if any is, or their mean."""

    is_max: bool
    divisor: float | None = None
    """What a sum is divided by, if not by the number of its taps that are in src."""
    empty: float | None = None
    """The result of a window that has no tap in src, if there may be such a one."""

    @property
    def selects(self) -> bool:
        return self.is_max

    @property
    def keeps_integers(self) -> bool:
        return True

    @property
    def needs_count(self) -> bool:
        return self.empty is not None or not (self.is_max or self.divisor)

    def finish(self, m: Math, total: Value, count: Value, load: Load) -> Value:
        if not self.is_max:
            total = total / (self.divisor or count)
        if self.reversing_scales:
            inverted = self.src.dtype.min + self.src.dtype.max - total
            total = m.where(m.compare(load(self.reversing_scales), "<", 0.0), inverted, total)
        if self.empty is None:
            return total
        return m.where(m.compare(count, "==", 0), self.empty, total)

    def with_scales_last(self) -> Self:
        src = self.src
        spatial = range(CHANNELS + 1, src.desc.rank)
        varies = any(operand.varies(d) for operand in src.operands[1:] for d in spatial)
        if not (src.scales and src.dtype.is_integer) or varies or self.empty is not None:
            return self
        if not self.is_max:
            stages = BinaryStage("mul", src.scales), *self.stages
            return replace(self, src=replace(src, scales=None), stages=stages)
        stages = *epilogue.dequantization(src), *self.stages
        return replace(self, src=Quantized(src.data), stages=stages, reversing_scales=src.scales)

    def as_reduction(self) -> Reduction | None:
        axes, dims = tuple(range(CHANNELS + 1, len(self.taps))), self.src.desc.dims
        for d in axes:
            rule = self.taps[d]
            if not isinstance(rule, Sliding) or rule.slide._replace(stride=1) != Slide(dims[d]):
                return None
        return Reduction(
            src=self.src,
            dst=self.dst,
            stages=self.stages,
            dynamic=self.dynamic,
            axes=axes,
            batch_invariant=self.batch_invariant,
            alg="max" if self.is_max else "mean",
        )


@dataclass(frozen=True, kw_only=True)
class Lrn(Windows):
    """x × (k + scale × Σ x²)^power, where x is src at the output's own index."""

    k: float
    scale: float
    power: float

    def term(self, x: Value) -> Value:
        return x * x

    def finish(self, m: Math, total: Value, count: Value, load: Load) -> Value:
        x = epilogue.apply(epilogue.dequantization(self.src), m, load(self.src.data), load)
        base = total * value(m, self.scale) + value(m, self.k)
        if self.power != -USUAL_BETA:
            return x * m.pow(base, value(m, self.power))
        root = m.sqrt(base)
        return x / (root * m.sqrt(root))


@dataclass(frozen=True, kw_only=True)
class Resampling(Windows):
    """The weighted sum of the taps. Where no rule has weights, it is the one tap as it is."""

    @property
    def selects(self) -> bool:
        return not any(rule and rule.has_weights for rule in self.taps)


@dataclass(frozen=True, kw_only=True)
class Filtering(Windows):
    """A convolution, summed tap by tap."""

    weights: Quantized

    @staticmethod
    def of(problem: Convolution) -> Filtering:
        is_one_to_one = problem.group_inputs == problem.group_outputs == 1
        spatial = (Sliding(slide, problem.transposed) for slide in problem.window)
        return Filtering(
            src=problem.src,
            dst=problem.dst,
            stages=problem.stages,
            dynamic=problem.dynamic,
            taps=(None, None if is_one_to_one else Grouped(), *spatial),
            weights=problem.weights,
        )

    @property
    def keeps_integers(self) -> bool:
        return True

    def extents(self, dim: int) -> Extents:
        whole, inputs = super().extents(dim), self.weights.desc.dims[1]
        if dim != CHANNELS or not inputs:
            return whole
        return Extents(inputs, whole.dst // (whole.src // inputs))


def contiguous_dim(desc: MemoryDesc) -> int:
    """The dim in which neighbours are nearest in memory."""
    longer = (d for d in reversed(range(desc.rank)) if desc.dims[d] > 1 and desc.axes[d].offset(1))
    return min(longer, key=lambda d: desc.axes[d].offset(1), default=desc.rank - 1)


def preferred_layout(operand: Operand) -> MemoryDesc:
    """What "any" becomes: dst's channels are innermost, in an image and in the weights."""
    return along(0 if operand.name == "weights" else CHANNELS, operand.dims, operand.dtype)
