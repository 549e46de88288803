"""Every formula of the epilogue, written once against a small maths namespace.

NumPy evaluates them, a printer turns them into C, and a kernel may bring a namespace of its own.
Its values support + - * / and negation, with each other and with Python floats on either side.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, TypeAlias

import numpy as np

from onedpy.memory.dtypes import DataType, convert

Value: TypeAlias = Any
COMPARISONS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "eq": "==", "ne": "!="}


class Scalar(float):
    """A post-op's number that reaches a kernel as a parameter, so that one kernel serves all."""

    def bits(self, dtype: DataType) -> int:
        """The number in a type of 32 or 64 bits, as a signed word."""
        return int.from_bytes(convert(np.array([self]), dtype).tobytes(), "little", signed=True)


class Math(Protocol):
    """Functions of values. Wherever there are several arguments, some may be Python floats."""

    def abs(self, x: Value) -> Value: ...
    def erf(self, x: Value) -> Value: ...
    def exp(self, x: Value) -> Value: ...
    def expm1(self, x: Value) -> Value: ...
    def log(self, x: Value) -> Value: ...
    def log1p(self, x: Value) -> Value: ...
    def logistic(self, x: Value) -> Value: ...
    def pow(self, x: Value, exponent: Value) -> Value: ...
    def rint(self, x: Value) -> Value: ...
    def sqrt(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def where(self, condition: Value, a: Value, b: Value) -> Value: ...

    def scalar(self, number: Any) -> Value:
        """The value of a Scalar."""

    def fmin(self, a: Value, b: Value) -> Value:
        """The smaller value; of a number and NaN, the number."""

    def fmax(self, a: Value, b: Value) -> Value:
        """The larger value; of a number and NaN, the number."""

    def compare(self, a: Value, relation: str, b: Value) -> Value:
        """A condition for `where`, by one of the relations in COMPARISONS."""


def _is(number: Value, literal: float) -> bool:
    return isinstance(number, int | float) and number == literal


def _clip(m: Math, x: Value, low: Value, high: Value) -> Value:
    return m.fmin(m.fmax(x, low), high)


def _leaky(m: Math, x: Value, slope: Value) -> Value:
    return m.where(m.compare(x, ">", 0.0), x, slope * x)


def _relu(m: Math, x: Value, alpha: Value, _: Value) -> Value:
    # Without a slope, no product: 0 × −∞ would be NaN.
    return m.where(m.compare(x, "<", 0.0), 0.0, x) if _is(alpha, 0) else _leaky(m, x, alpha)


def _softplus(m: Math, x: Value) -> Value:
    return m.fmax(x, 0.0) + m.log1p(m.exp(-m.abs(x)))  # log(1 + eˣ) that cannot overflow


def _gelu_tanh(m: Math, x: Value, *_: float) -> Value:
    # (1 + tanh u) / 2 is logistic(2u), which is cheaper and does not cancel for negative x.
    c = 2 * math.sqrt(2 / math.pi)
    return x * m.logistic(x * (x * x * (0.044715 * c) + c))


ELTWISE: dict[str, Callable[[Math, Value, Value, Value], Value]] = {
    "abs": lambda m, x, a, b: m.abs(x),
    "clip": _clip,
    "clip_v2": _clip,
    "elu": lambda m, x, a, b: m.where(m.compare(x, ">", 0.0), x, a * m.expm1(x)),
    "exp": lambda m, x, a, b: m.exp(x),
    "gelu_erf": lambda m, x, a, b: 0.5 * x * (1.0 + m.erf(x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda m, x, a, b: _clip(m, a * x + b, 0.0, 1.0),
    "hardswish": lambda m, x, a, b: x * _clip(m, a * x + b, 0.0, 1.0),
    "linear": lambda m, x, a, b: a * x + b,
    "log": lambda m, x, a, b: m.log(x),
    "logistic": lambda m, x, a, b: m.logistic(x),
    "mish": lambda m, x, a, b: x * m.tanh(_softplus(m, x)),
    "pow": lambda m, x, a, b: a * m.pow(x, b),
    "relu": _relu,
    "round": lambda m, x, a, b: m.rint(x),
    "rsqrt": lambda m, x, a, b: 1.0 / m.sqrt(x + a),
    "saturate": lambda m, x, a, b: m.where(m.compare(x, "==", x), _clip(m, x, -a, a), x),
    "soft_relu": lambda m, x, a, b: _softplus(m, a * x) / a,
    "sqrt": lambda m, x, a, b: m.sqrt(x),
    "square": lambda m, x, a, b: x * x,
    "swish": lambda m, x, a, b: x * m.logistic(x if _is(a, 1) else a * x),
    "tanh": lambda m, x, a, b: m.tanh(x),
}


def _indicator(relation: str) -> Callable[[Math, Value, Value], Value]:
    return lambda m, x, y: m.where(m.compare(x, relation, y), 1.0, 0.0)


BINARY: dict[str, Callable[[Math, Value, Value], Value]] = {
    "add": lambda m, x, y: x + y,
    "sub": lambda m, x, y: x - y,
    "mul": lambda m, x, y: x * y,
    "div": lambda m, x, y: x / y,
    "min": lambda m, x, y: m.fmin(x, y),
    "max": lambda m, x, y: m.fmax(x, y),
    "prelu": _leaky,
    **{name: _indicator(relation) for name, relation in COMPARISONS.items()},
}


INTERNAL = ("prelu", "rsqrt", "saturate")
"""Algorithms that lowering uses, but that are no Eltwise or Binary post-op."""


@dataclass(frozen=True)
class DynamicRange:
    """How a group's dynamic scale, and its zero point if it has one, follow from its values.

    A kernel takes the maxima of each value's `magnitudes` over the group, starting from 0.
    """

    data: DataType
    scales: DataType
    is_asymmetric: bool

    @property
    def sides(self) -> int:
        """How many magnitudes a value has."""
        return 2 if self.is_asymmetric else 1

    def magnitudes(self, m: Math, x: Value) -> tuple[Value, ...]:
        """|x|, or with zero points how far x lies above 0 and below it.

        A value that no scale can bring into the type counts as infinite: a maximum would drop NaN.
        """
        if self.is_asymmetric:
            # Intel's OpenCL compiler mixes up the threads' values if this is a plain negation.
            return m.fmin(x, math.inf), 0.0 - x
        if self.data.min >= 0:
            return (m.where(m.compare(x, ">=", 0.0), x, math.inf),)
        return (m.fmin(m.abs(x), math.inf),)

    def scale(self, m: Math, maxima: Sequence[Value]) -> Value:
        """The scale, ready to be converted to its type. It is NaN if a maximum is out of reach.

        Otherwise it is neither 0 nor infinite, so the data can be divided by it. An e4m3 scale
        saturates instead, as NVFP4's recipe expects of outliers beyond its global scale.
        """
        amax = reduce(m.fmax, maxima)
        if self.scales is DataType.e8m0:  # whose conversion keeps the exponent
            scale = m.fmin(amax, DataType.f32.max) * 2.0 ** -math.floor(math.log2(self.data.max))
            amax = m.where(m.compare(amax, ">", DataType.f32.max), math.inf, amax)
        else:
            steps = self.data.max - self.data.min * self.is_asymmetric
            ratio = reduce(operator.add, (side / steps for side in maxima))
            scale = _clip(m, ratio, self.scales.tiny, self.scales.max)
            if self.scales is not DataType.f8_e4m3:
                scale = m.where(m.compare(amax, "==", 0.0), 1.0, scale)
                amax = m.where(m.compare(ratio, ">", self.scales.max), math.inf, amax)
        return scale + (amax - amax)  # Infinity minus itself is NaN.

    def zero_point(self, m: Math, maxima: Sequence[Value], stored_scale: Value) -> Value:
        """The zero point that takes the group's least value, or else 0, to the type's least."""
        return m.fmin(m.rint(maxima[1] / stored_scale) + self.data.min, self.data.max)
