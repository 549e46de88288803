"""How far each step of a correct implementation may be from the float64 value.

That depends on the data, so whoever fills the inputs chooses `Stepwise` or `WorstCase`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from onedpy.cli.reference.formats import BF16, F16, F32, Array, Format
from onedpy.cli.reference.interval import Interval

ULP = F32.epsilon  # a whole unit in the last place, since matrix units truncate
# A quotient may be a product with an approximate reciprocal, and scales may be merged in any order.
A_FEW_ULPS = 4 * ULP
F32_MIN_NORMAL = 2.0**-126  # smaller results may be flushed to zero
FUNCTION_ULPS = 8  # of the exp, log or reciprocal root inside a softmax or a norm
# These are benchdnn's thresholds for a function such as exp.
_FUNCTION_ABSOLUTE, _FUNCTION_RELATIVE = 2e-5, 8e-6


def is_power_of_two(values: ArrayLike) -> Array:
    return np.asarray(np.abs(np.frexp(values)[0]) == 0.5)


def sum_ulps(terms: int) -> float:
    """The error of a sum in any order, in ulps of the sum of its terms' magnitudes.

    Roundings go either way, so they add up as the root of their number. The worst case, which grows
    as the number itself, would hide a lost term in a long row.
    """
    return 2 * math.sqrt(terms) + 2


def _rounding_error(x: Interval, magnitude: Array, ulps: int) -> Array:
    """The error of f32 rounding. A multiple of 1/256 below 2**15 has none, in any order of sums."""
    is_short = (x.low == x.high) & (magnitude < 2**15) & (np.rint(x.low * 256) == x.low * 256)
    return np.where(is_short, 0, ulps * ULP * magnitude + F32_MIN_NORMAL)


class Tolerance(ABC):
    """f32 arithmetic on intervals."""

    coarsest_function: float
    """A function may be as coarse as dst's epsilon, but no coarser than this."""

    @abstractmethod
    def rounded(self, x: Interval, worst_error: Callable[[], ArrayLike]) -> Interval:
        """Allow for the rounding of the step whose exact result is `x`."""

    @abstractmethod
    def post_op_input(self, x: Interval) -> Interval:
        """Allow any result for the values on which a post-op is not checked."""

    def add(self, x: Interval, y: Array | float) -> Interval:
        total = x.map(lambda v: v + y)
        return self.rounded(total, lambda: _rounding_error(total, x.magnitude + np.abs(y), ulps=2))

    def multiply(self, x: Interval, y: Array | float) -> Interval:
        product = x.map(lambda v: v * y)
        return self.rounded(product, lambda: _rounding_error(product, product.magnitude, ulps=2))

    def square(self, x: Interval) -> Interval:
        square = x.map(np.square, 0)
        return self.rounded(square, lambda: _rounding_error(square, square.magnitude, ulps=1))

    def scale(self, x: Interval, scales: Array) -> Interval:
        return self.multiply(x, scales)

    def divide(self, x: Interval, y: Array | float) -> Interval:
        quotient, is_exact = x.map(lambda v: v / y), is_power_of_two(y)
        if is_exact.all():
            return quotient
        return quotient.widen(np.where(is_exact, 0, A_FEW_ULPS * quotient.magnitude))

    def approximate(self, x: Interval, dst: Format) -> Interval:
        """Allow for the error of a function such as exp, whose exact result is `x`."""
        epsilon = min(dst.epsilon, self.coarsest_function)
        x = self.rounded(x, lambda: 0)
        return x.widen(max(epsilon, _FUNCTION_ABSOLUTE), max(epsilon, _FUNCTION_RELATIVE))

    def store(self, x: Interval, dst: Format, *, is_double: bool) -> Interval:
        """Convert a result that is held in f32, or with `is_double` in f64."""
        if dst.name == "e8m0":  # it drops the sign, and what it makes of infinity is not defined
            return x.finite_only().map(dst.convert, 0)
        return x.map_ends(dst.convert)


class WorstCase(Tolerance):
    """For any data. Steps may be regrouped, so each may be off by an ulp or two of its operands."""

    coarsest_function = BF16.epsilon

    def rounded(self, x: Interval, worst_error: Callable[[], ArrayLike]) -> Interval:
        return x.widen(worst_error())

    def post_op_input(self, x: Interval) -> Interval:
        return x.finite_only()


class Stepwise(Tolerance):
    """For data whose sums are exact in f32 in any order, such as small integers.

    Each later step gives its exact result, or that result rounded to f32.
    """

    coarsest_function = F16.epsilon

    def rounded(self, x: Interval, worst_error: Callable[[], ArrayLike]) -> Interval:
        return x.or_in_f32()

    def post_op_input(self, x: Interval) -> Interval:
        return x.unknown_at(np.isnan(x.low))  # min, max and comparisons do not define NaN

    def add(self, x: Interval, y: Array | float) -> Interval:
        # The term of a sum post-op is a product, which may itself have been rounded.
        error = np.abs(F32.convert(y) - y)
        return super().add(x.widen(error) if error.any() else x, y)

    def scale(self, x: Interval, scales: Array) -> Interval:
        x = self.multiply(x, scales)
        return x if is_power_of_two(scales).all() else x.widen(relative=A_FEW_ULPS)

    def store(self, x: Interval, dst: Format, *, is_double: bool) -> Interval:
        is_from_f32 = not is_double and not dst.is_integer and dst.bits < F32.bits
        held = x.map_ends(F32.convert) if is_from_f32 else x
        return super().store(held, dst, is_double=is_double)
