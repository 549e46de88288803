"""Interval arithmetic: the least and greatest value that a right implementation may hold.

A threshold on the final result cannot follow an error through a comparison, a rounding or a
cancellation. Bounds can, and they stay a single point for as long as f32 is exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from onedpy.cli.bench.formats import F32, Array, Format

_NOWHERE = np.zeros((), bool)


@dataclass(frozen=True)
class Bounds:
    low: Array
    high: Array  # the same object as `low` while every element is exact
    free: Array  # where the definition leaves the result open

    @classmethod
    def exactly(cls, values: Array) -> "Bounds":
        return cls(values, values, _NOWHERE)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    def release(self, where: Array) -> "Bounds":
        return Bounds(self.low, self.high, self.free | where)

    def widen(self, absolute: ArrayLike = 0.0, relative: float = 0.0) -> "Bounds":
        def slack(x: Array) -> Array:
            finite = np.minimum(np.abs(x), F32.largest)
            return np.asarray(np.maximum(absolute, relative * finite))

        return Bounds(self.low - slack(self.low), self.high + slack(self.high), self.free)

    def through_f32(self) -> "Bounds":
        """Allow the values to be rounded to f32, or not to be, as in a fused multiply-add."""
        low = self.low.astype(np.float32)
        if self.is_exact and np.array_equal(low, self.low):
            return self
        high = low if self.is_exact else self.high.astype(np.float32)
        return Bounds(np.minimum(self.low, low), np.maximum(self.high, high), self.free)

    def apply(self, function: Callable[[Array], Array], turn: ArrayLike | None = None) -> "Bounds":
        """One f32 operation. Between close bounds it is monotonic, except perhaps at `turn`."""
        if self.is_exact:
            exact = np.asarray(function(self.low), np.float64)
            return Bounds(exact, exact, self.free).through_f32()
        points = [self.low, self.high]
        if turn is not None:
            points.append(np.clip(turn, self.low, self.high))
        images = [np.asarray(function(point), np.float64) for point in points]
        low, high = reduce(np.minimum, images), reduce(np.fmax, images)
        sometimes_nan = np.isnan(low) != np.isnan(high)
        return Bounds(low, high, self.free | sometimes_nan).through_f32()

    def stored_as(self, format_: Format) -> "Bounds":
        low = format_.round(self.low)
        if self.is_exact:
            return Bounds(low, low, self.free)
        high = format_.round(self.high)
        if format_.name == "e8m0":  # it drops the sign, which turns negative bounds round
            low, high = np.minimum(low, high), np.maximum(low, high)
        return Bounds(low, high, self.free)

    def excludes(self, values: Array) -> Array:
        inside = (self.low <= values) & (values <= self.high)
        if not inside.all():
            inside |= self.free | np.isnan(self.low) & np.isnan(values)
        return np.asarray(~inside)
