"""The epilogue: the stages that each value passes through on its way to dst."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onedpy.primitives.formulas import BINARY, ELTWISE, Math, Scalar, Value
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.post_ops import Binary, Eltwise, PostOp, PRelu, Select, Sum

Load: TypeAlias = Callable[[Operand], Value]
"""Loads an operand's value for the current elements, in the type that the stages compute in."""

LITERALS = (0, 1, -1, 2, 3, 1 / 2, 1 / 6, math.inf, -math.inf)
"""The values that simplify a formula, and so are compiled into kernels. Others are Scalars."""


@dataclass(frozen=True)
class EltwiseStage:
    """An eltwise algorithm."""

    alg: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def operands(self) -> tuple[Operand, ...]:
        return ()

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        return ELTWISE[self.alg](m, x, value(m, self.alpha), value(m, self.beta))


@dataclass(frozen=True)
class BinaryStage:
    """A binary algorithm: a scale, a bias, a zero point, PReLU or a binary post-op."""

    alg: str
    operand: Operand
    scales: Operand | None = None
    zero_points: Operand | None = None
    """`scales` and `zero_points` dequantise the operand."""
    factor: float = 1.0
    """What the operand is then multiplied by, as a term of a sum is."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self._tensor.operands

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        y = apply(dequantization(self._tensor), m, load(self.operand), load)
        return BINARY[self.alg](m, x, y if self.factor == 1 else value(m, self.factor) * y)

    @property
    def _tensor(self) -> Quantized:
        return Quantized(self.operand, self.scales, self.zero_points)


@dataclass(frozen=True)
class SumStage:
    """The sum post-op. Its operand is the user's dst, perhaps read as another type."""

    operand: Operand
    scale: float = 1.0
    zero_point: float = 0

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.operand,)

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        if self.scale == 0:  # As with a BLAS beta of 0, NaN in the old dst is ignored.
            return x
        old = load(self.operand)
        if self.zero_point:
            old = old - value(m, self.zero_point)
        return x + (old if self.scale == 1 else value(m, self.scale) * old)


@dataclass(frozen=True)
class SelectStage:
    """The select post-op."""

    other: Operand
    condition: Operand

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.other, self.condition

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        return m.where(m.compare(load(self.condition), "!=", 0.0), x, load(self.other))


@dataclass(frozen=True)
class NormalizeStage:
    """A norm whose statistics are given. Without a mean it is an RMS norm."""

    mean: Operand | None
    variance: Operand
    eps: float
    is_per_channel: bool = False
    """Whether all the pixels of a channel share its statistics, and the γ and β that follow."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *filter(None, [self.mean]), self.variance

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        centred = x - load(self.mean) if self.mean else x
        return centred * EltwiseStage("rsqrt", self.eps).apply(m, load(self.variance), load)


Stage: TypeAlias = EltwiseStage | BinaryStage | SumStage | SelectStage | NormalizeStage


@dataclass(frozen=True)
class Correction:
    """Zero-point compensation: turns Σ a·w into Σ (a − a₀)(w − w₀), in 64-bit integers.

    It lets matrix units multiply the stored integers. a₀ and w₀ are each a zero point, if any, plus
    a shift: u8 data that was moved into s8 by subtracting 128 has a shift of −128. One input's sums
    along K are needed only if the other input has a zero point or a shift.
    """

    k: int
    src_sums: Operand | None = None
    weights_sums: Operand | None = None
    src_zero_points: Operand | None = None
    weights_zero_points: Operand | None = None
    src_shift: int = 0
    weights_shift: int = 0

    @property
    def operands(self) -> tuple[Operand, ...]:
        every = self.src_sums, self.weights_sums, self.src_zero_points, self.weights_zero_points
        return tuple(operand for operand in every if operand)

    def apply(self, x: Value, load: Load, k: Value) -> Value:
        """Correct the sums `x`. `k` is `self.k` as a value, so a kernel can read it at run time."""

        def loaded(operand: Operand | None) -> Value:
            return load(operand) if operand else 0

        src_zero = loaded(self.src_zero_points) + self.src_shift
        weights_zero = loaded(self.weights_zero_points) + self.weights_shift
        centred = loaded(self.weights_sums) - k * weights_zero
        return x - src_zero * centred - weights_zero * loaded(self.src_sums)


def lower_post_op(op: PostOp, name: str, operand: Callable[[str], Operand]) -> Stage:
    """The stage of a post-op whose arguments start with `name`. `operand` looks those up."""
    match op:
        case Eltwise():
            return eltwise_stage(op)
        case Sum():
            dst = operand("dst")
            old = Operand(dst.name, dst.desc.with_dtype(op.dtype or dst.dtype))
            return SumStage(old, parameter(op.scale), parameter(op.zero_point))
        case Binary():
            return BinaryStage(op.alg, operand(name))
        case PRelu():
            return BinaryStage("prelu", operand(name))
        case Select():
            return SelectStage(operand(name), operand(f"{name}_condition"))


def eltwise_stage(op: Eltwise) -> EltwiseStage:
    return EltwiseStage(op.alg, parameter(op.alpha), parameter(op.beta))


def parameter(number: float) -> float:
    """A user's number as a problem holds it: one of the LITERALS, or else a Scalar."""
    return float(number) if number in LITERALS else Scalar(number)


def value(m: Math, number: float) -> Value:
    """A number of a problem, ready to be used in a formula."""
    return number if type(number) in (int, float) else m.scalar(number)


def apply(stages: Iterable[Stage], m: Math, x: Value, load: Load) -> Value:
    for stage in stages:
        x = stage.apply(m, x, load)
    return x


def operands(stages: Iterable[Stage]) -> tuple[Operand, ...]:
    """The operands that the stages read, each once, in order."""
    return tuple(dict.fromkeys(operand for stage in stages for operand in stage.operands))


def hoist_scales(
    factor: Quantized,
    summed: Iterable[int],
    in_dst: Sequence[int | None] = (),
    *,
    like: Quantized | None = None,
) -> tuple[Quantized, tuple[Stage, ...]]:
    """A factor of a sum, less any scales that are constant in it, and the stage for those.

    `in_dst` arranges their dims as `Operand.take` does. If `like` is given, its scales decide.
    """
    scales, deciding = factor.scales, (like or factor).scales
    if not (scales and deciding) or any(map(deciding.varies, summed)):
        return factor, ()
    stage = BinaryStage("mul", scales.take(in_dst) if in_dst else scales)
    return replace(factor, scales=None), (stage,)


def affine(gamma: Operand | None, beta: Operand | None) -> tuple[Stage, ...]:
    """The stages that scale and shift a result, as a norm's γ and β or a bias do."""
    return _combine(("mul", gamma), ("add", beta))


def dequantization(tensor: Quantized) -> tuple[Stage, ...]:
    """The stages that turn a tensor's stored values into real ones."""
    return _combine(("sub", tensor.zero_points), ("mul", tensor.scales))


def quantization(tensor: Quantized) -> tuple[Stage, ...]:
    """The stages that turn real values into those that are converted and stored."""
    stages = _combine(("div", tensor.scales), ("add", tensor.zero_points))
    return (*stages, EltwiseStage("saturate", tensor.dtype.max)) if tensor.saturates else stages


def _combine(*steps: tuple[str, Operand | None]) -> tuple[Stage, ...]:
    return tuple(BinaryStage(alg, operand) for alg, operand in steps if operand)
