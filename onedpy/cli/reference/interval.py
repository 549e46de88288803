"""Interval arithmetic: the least and greatest value that a correct implementation may hold.

A threshold on the final result cannot follow an error through a comparison, a rounding or a
cancellation. An interval can, and it stays a single point for as long as the arithmetic is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from onedpy.cli.reference.formats import F32, Array


@dataclass(frozen=True)
class Interval:
    """An interval for each element of a tensor. Ends that are NaN stand for a result of NaN."""

    low: Array
    high: Array
    """The same object as `low` while every element is exact, which halves the work."""
    known: Array | np.bool_ = np.True_
    """False where the definition allows any result."""

    @classmethod
    def exactly(cls, values: ArrayLike) -> Interval:
        point = np.asarray(values, np.float64)
        return cls(point, point)

    @classmethod
    def concatenate(cls, parts: Sequence[Interval], axis: int) -> Interval:
        low = np.concatenate([part.low for part in parts], axis)
        is_exact = all(part.is_exact for part in parts)
        high = low if is_exact else np.concatenate([part.high for part in parts], axis)
        known = np.concatenate([np.broadcast_to(p.known, p.low.shape) for p in parts], axis)
        return cls(low, high, known)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def reshape(self, dims: Sequence[int]) -> Interval:
        ends = self.map_ends(lambda end: end.reshape(dims))
        known = np.broadcast_to(self.known, self.low.shape).reshape(dims)
        return Interval(ends.low, ends.high, known)

    def unknown_at(self, where: Array) -> Interval:
        return Interval(self.low, self.high, self.known & ~where)

    def finite_only(self) -> Interval:
        """Allow any result where the value is NaN, or too large for f32."""
        return self.unknown_at(~(self.magnitude <= F32.largest))

    def map_ends(self, function: Callable[[Array], Array]) -> Interval:
        """Apply a function that never decreases."""
        low = function(self.low)
        return Interval(low, low if self.is_exact else function(self.high), self.known)

    def map(self, function: Callable[[Array], ArrayLike], *turns: ArrayLike) -> Interval:
        """Apply a function that is monotonic between the points `turns`."""
        if self.is_exact:
            return self.map_ends(lambda v: np.asarray(function(v), np.float64))
        points = [self.low, self.high, *(np.clip(turn, self.low, self.high) for turn in turns)]
        images = [np.asarray(function(point), np.float64) for point in points]
        low, high = reduce(np.minimum, images), reduce(np.maximum, images)
        only_sometimes_nan = np.isnan(low) & ~np.isnan(reduce(np.fmax, images))
        unbounded = (low == -np.inf) & (high == np.inf)
        return Interval(low, high, self.known).unknown_at(only_sometimes_nan | unbounded)

    def hull(self, other: Interval) -> Interval:
        """The least interval that holds both."""
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        both = Interval(low, high, self.known & other.known)
        return both.unknown_at(np.isnan(self.low) != np.isnan(other.low))

    def widen(self, absolute: ArrayLike = 0.0, relative: float = 0.0) -> Interval:
        """Move each finite end outwards by the greater of the two errors."""

        def error(end: Array) -> Array:
            return np.where(np.isfinite(end), np.fmax(absolute, relative * np.abs(end)), 0)

        return Interval(self.low - error(self.low), self.high + error(self.high), self.known)

    def or_in_f32(self) -> Interval:
        """Allow the values to be rounded to f32, or not to be, as inside a fused multiply-add."""
        rounded = self.map_ends(F32.convert)
        if self.is_exact and np.array_equal(rounded.low, self.low):
            return self
        return self.hull(rounded)

    def admits(self, values: Array) -> Array:
        inside = (self.low <= values) & (values <= self.high)
        if not inside.all():
            inside = inside | ~self.known | np.isnan(self.low) & np.isnan(values)
        return np.asarray(inside)
