"""The epilogue: the stages that each value passes through on its way to dst."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from onedpy.primitives.formulas import BINARY, ELTWISE, Math, Value
from onedpy.primitives.operand import Operand, Quantized

Load: TypeAlias = Callable[[Operand], Value]
"""Gives an operand's value for the elements at hand, in the type of the arithmetic."""


@dataclass(frozen=True)
class Activate:
    """An eltwise algorithm."""

    alg: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def operands(self) -> tuple[Operand, ...]:
        return ()

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        return ELTWISE[self.alg](m, x, self.alpha, self.beta)


@dataclass(frozen=True)
class Combine:
    """A binary algorithm: a scale, a bias, a zero point, PReLU or a binary post-op."""

    alg: str
    operand: Operand

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.operand,)

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        return BINARY[self.alg](m, x, load(self.operand))


@dataclass(frozen=True)
class Accumulate:
    """The sum post-op. Its operand is the user's dst, perhaps read as another type."""

    operand: Operand
    scale: float = 1.0
    zero_point: int = 0

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.operand,)

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        if self.scale == 0:  # as with a BLAS beta of 0, NaN in the old dst does no harm
            return x
        old = load(self.operand)
        if self.zero_point:
            old = old - float(self.zero_point)
        return x + (old if self.scale == 1 else self.scale * old)


@dataclass(frozen=True)
class Choose:
    """The select post-op."""

    other: Operand
    condition: Operand

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.other, self.condition

    def apply(self, m: Math, x: Value, load: Load) -> Value:
        return m.where(m.compare(load(self.condition), "!=", 0.0), x, load(self.other))


Stage: TypeAlias = Activate | Combine | Accumulate | Choose


@dataclass(frozen=True)
class Correction:
    """Turns Σ a·w into Σ (a − zero of a)(w − zero of w), in 64-bit integers.

    It lets matrix units multiply the stored integers. A zero is its operand, if any, plus its
    shift: u8 data that was moved into s8 by subtracting 128 has a shift of −128. A side's sums
    along K are needed only if the other side has a zero.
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
        """`k` is `self.k` as a value, so that generated source need not depend on it."""

        def value(operand: Operand | None) -> Value:
            return load(operand) if operand else 0

        src_zero = value(self.src_zero_points) + self.src_shift
        weights_zero = value(self.weights_zero_points) + self.weights_shift
        centred = value(self.weights_sums) - k * weights_zero
        return x - src_zero * centred - weights_zero * value(self.src_sums)


def apply(stages: Iterable[Stage], m: Math, x: Value, load: Load) -> Value:
    for stage in stages:
        x = stage.apply(m, x, load)
    return x


def operands(stages: Iterable[Stage]) -> tuple[Operand, ...]:
    """What the stages read, each once, in order."""
    return tuple(dict.fromkeys(operand for stage in stages for operand in stage.operands))


def dequantization(tensor: Quantized) -> tuple[Stage, ...]:
    """From stored values to real ones."""
    return _combine(("sub", tensor.zero_points), ("mul", tensor.scales))


def quantization(tensor: Quantized) -> tuple[Stage, ...]:
    """From real values to those that are converted and stored."""
    stages = _combine(("div", tensor.scales), ("add", tensor.zero_points))
    return (*stages, Activate("saturate", tensor.dtype.max)) if tensor.saturates else stages


def _combine(*steps: tuple[str, Operand | None]) -> tuple[Stage, ...]:
    return tuple(Combine(alg, operand) for alg, operand in steps if operand)
