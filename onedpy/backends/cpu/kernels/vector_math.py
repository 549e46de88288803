"""The epilogue's maths on vectors of f32, with no call to a C library."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.formats import BIAS, MANTISSA, ROUNDER
from onedpy.jit.code import F32, F64, I32, Code, Like, Value

LN2 = math.log(2)
# This part of ln(2) has so few bits that its product with an exponent is exact.
LN2_HIGH = 355 / 512
# The arguments at which exp becomes subnormal, and at which it is sure to be 0 and infinity.
EXP_SUBNORMAL, EXP_ZERO, EXP_INFINITE = -87.0, -104.0, 89.0
TANH_IS_ONE = 10.0

# (e^r − 1 − r) / r², interpolated at the Chebyshev nodes of |r| ≤ ln(2) / 2.
EXP_TERMS = (0.5, 0.16666577, 0.041666552, 0.0083631731, 0.0013926375)
# (atanh(s) / s − 1) / s², in powers of s².
ATANH_TERMS = (1 / 3, 1 / 5, 1 / 7, 1 / 9)
# Abramowitz and Stegun 7.1.26: within 1.5e-7 of erf.
ERF_P, ERF_TERMS = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


class VectorMath:
    """Implements `primitives.formulas.Math`."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def scalar(self, field: str) -> Value:
        return self.code.field(field, F32)

    def abs(self, x: Value) -> Value:
        return self.code.lanewise("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return self.code.lanewise("sqrt", x)

    def rint(self, x: Value) -> Value:
        return formats.rint(x)

    def compare(self, a: Value, operator: str, b: Like) -> Value:
        return a.compare(operator, b)

    def where(self, condition: Value, a: Like, b: Like) -> Value:
        return self.code.where(condition, a, b)

    def fmin(self, a: Value, b: Like) -> Value:
        return self._unless_nan(b, self.code.min(a, b), a)

    def fmax(self, a: Value, b: Like) -> Value:
        return self._unless_nan(b, self.code.max(a, b), a)

    def exp(self, x: Value) -> Value:
        n, rest = self._split_exp(self.code.clamp(x, EXP_ZERO, EXP_INFINITE))
        half = n >> 1  # 2^n alone may be out of range even though the result is not.
        return (rest + 1.0) * _power_of_two(half) * _power_of_two(n - half)

    def exp_of_negative(self, x: Value) -> Value:
        """e^x for x ≤ 0, in half the instructions. Results below 2^-126.5 become 0."""
        fma = self.code.multiply_add
        x = self.code.max(-BIAS * LN2, x)
        shifted = fma(x, 1 / LN2, ROUNDER + BIAS)  # Its low bits are the exponent field of 2^n.
        n = shifted - (ROUNDER + BIAS)
        r = fma(n, LN2_HIGH - LN2, fma(n, -LN2_HIGH, x))
        return self._polynomial(r, (1.0, 1.0, *EXP_TERMS)) * (shifted.view(I32) << MANTISSA).view(
            F32
        )

    def expm1(self, x: Value) -> Value:
        n, rest = self._split_exp(self.code.clamp(x, EXP_SUBNORMAL / 2, EXP_INFINITE))
        half = _power_of_two(n - 1)
        return 2.0 * self.code.multiply_add(half, rest, half - 0.5)

    def logistic(self, x: Value) -> Value:
        n, rest = self._split_exp(self.code.clamp(-x, EXP_SUBNORMAL, EXP_INFINITE))
        return 1.0 / self.code.multiply_add(rest + 1.0, _power_of_two(n), 1.0)

    def tanh(self, x: Value) -> Value:
        expm1 = self.expm1(2.0 * self.code.clamp(x, -TANH_IS_ONE, TANH_IS_ONE))
        return expm1 / (expm1 + 2.0)

    def erf(self, x: Value) -> Value:
        t = 1.0 / self.code.multiply_add(self.abs(x), ERF_P, 1.0)
        n, rest = self._split_exp(self.code.max(EXP_SUBNORMAL / 2, -x * x))
        tail = t * self._polynomial(t, ERF_TERMS) * (rest + 1.0) * _power_of_two(n)
        return formats.copy_sign(1.0 - tail, x)

    def log(self, x: Value) -> Value:
        exponent, rest = self._split_log(x)
        return self.code.multiply_add(exponent, LN2, rest)

    def log1p(self, x: Value) -> Value:
        rounded = 1.0 + x
        lost = (x - (rounded - 1.0)) / rounded
        return self.log(rounded) + self._unless_nan(lost, lost, 0.0)

    def pow(self, x: Value, exponent: Like) -> Value:
        code = self.code
        if not isinstance(exponent, Value):
            if exponent in (0, 1, 2, 3):
                return math.prod([x] * int(exponent), start=code.constant(1.0, F32, x.lanes))
            if exponent == -1:
                return 1.0 / x
        x, exponent = code.unify(x, exponent)
        # exp magnifies the rounding error of its argument, so the argument is computed in f64, and
        # applied as a high and a low part.
        whole, rest = self._split_log(self.abs(x))
        argument = (whole.to(F64) * LN2 + rest.to(F64)) * exponent.to(F64)
        high = argument.to(F32)
        low = code.where(self.abs(high) < -EXP_ZERO, (argument - high.to(F64)).to(F32), 0.0)
        magnitude = code.where(self.abs(x) == 1.0, 1.0, self.exp(high) * (1.0 + low))
        is_whole, is_even = (self.rint(n) == n for n in (exponent, exponent * 0.5))
        of_fraction = code.where((x < 0.0) & (x > -math.inf), math.nan, magnitude)
        return code.where(
            is_whole, code.where(is_even, magnitude, formats.copy_sign(magnitude, x)), of_fraction
        )

    def _unless_nan(self, tested: Like, usual: Value, otherwise: Like) -> Value:
        tested = self.code.unify(tested, usual)[0]
        return self.code.where(tested.compare("==", tested), usual, otherwise)

    def _polynomial(self, x: Value, terms: Sequence[float]) -> Value:
        total = self.code.constant(terms[-1], F32)
        for term in reversed(terms[:-1]):
            total = self.code.multiply_add(total, x, term)
        return total

    def _split_exp(self, x: Value) -> tuple[Value, Value]:
        """The integer n and the small float `rest` for which e^x is 2^n (1 + rest)."""
        fma = self.code.multiply_add
        shifted = fma(x, 1 / LN2, ROUNDER)
        n = shifted - ROUNDER
        r = fma(n, LN2_HIGH - LN2, fma(n, -LN2_HIGH, x))
        rounder_bits = self.code.constant(ROUNDER, F32).view(I32)
        return shifted.view(I32) - rounder_bits, fma(r * r, self._polynomial(r, EXP_TERMS), r)

    def _split_log(self, x: Value) -> tuple[Value, Value]:
        """The whole number e and the small `rest` for which log(x) is e ln(2) + rest."""
        code = self.code
        is_subnormal = x < 2.0 ** (1 - BIAS)
        bits = code.where(is_subnormal, x * 2.0**MANTISSA, x).view(I32)
        exponent = (bits - code.constant(math.sqrt(0.5), F32).view(I32)) >> MANTISSA
        mantissa = (bits - (exponent << MANTISSA)).view(F32)  # The mantissa is between √½ and √2.
        s = (mantissa - 1.0) / (mantissa + 1.0)
        rest = 2.0 * code.multiply_add(s * s * s, self._polynomial(s * s, ATANH_TERMS), s)
        rest = code.where(x < math.inf, rest, x)
        rest = code.where(x == 0.0, -math.inf, code.where(x < 0.0, math.nan, rest))
        return code.where(is_subnormal, exponent - MANTISSA, exponent).to(F32), rest


def _power_of_two(n: Value) -> Value:
    return ((n + BIAS) << MANTISSA).view(F32)
