"""Convolution, pooling, local response norm and resampling, which read a pixel's neighbours."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onedpy.cli.reference import rows
from onedpy.cli.reference.formats import Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline
from onedpy.cli.reference.tolerance import A_FEW_ULPS, FUNCTION_ULPS, sum_ulps

Index = tuple[Any, ...]


class Axis(NamedTuple):
    """A window that takes `places` places along an image of `extent` pixels."""

    extent: int
    places: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def pairs(self, tap: int) -> tuple[Array, Array]:
        """The places at which a tap lies inside the image, and its pixels there."""
        pixels = np.arange(self.places) * self.stride + tap * self.dilation - self.before
        inside = np.flatnonzero((pixels >= 0) & (pixels < self.extent))
        return inside, pixels[inside]

    @property
    def has_empty_places(self) -> bool:
        """Whether the window is anywhere wholly in the padding."""
        return not _pooled(np.ones(self.extent), [self]).all()


def _taps(axes: Sequence[Axis]) -> Iterator[tuple[Index, Index, Index]]:
    """For each tap, its index in the weights, its places and its pixels, along the last dims."""
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        pairs = [axis.pairs(k) for axis, k in zip(axes, tap, strict=True)]
        places, pixels = (np.ix_(*(pair[side] for pair in pairs)) for side in (0, 1))
        yield (..., *tap), (..., *places), (..., *pixels)


def convolve(
    src: Array, weights: Array, axes: Sequence[Axis], groups: int, *, transposed: bool
) -> Array:
    """The weights are [OC, IC / groups, *kernel]. With `transposed`, the image is the result."""
    batch, (outputs, inputs) = len(src), weights.shape[:2]
    dst = np.zeros((batch, outputs, *(a.extent if transposed else a.places for a in axes)))
    for tap, places, pixels in _taps(axes):
        read, written = (places, pixels) if transposed else (pixels, places)
        terms = src[read]
        size = terms.shape[2:]
        by_group = weights[tap].reshape(groups, outputs // groups, inputs)
        sums = by_group @ terms.reshape(batch, groups, inputs, math.prod(size))
        dst[written] += sums.reshape(batch, outputs, *size)
    return dst


def _pooled(image: Array, axes: Sequence[Axis], join: np.ufunc = np.add, start: float = 0) -> Array:
    outer = image.shape[: image.ndim - len(axes)]
    result = np.full((*outer, *(axis.places for axis in axes)), start, np.float64)
    for _, places, pixels in _taps(axes):
        result[places] = join(result[places], image[pixels])
    return result


def _gathered(x: Interval, total: Callable[[Array], Array]) -> Interval:
    """Apply a function that never decreases, and may change the dims, to a known src."""
    ends = x.map_ends(total)
    return Interval(ends.low, ends.high)


def pooling(pipeline: Pipeline, axes: Sequence[Axis], alg: str) -> Interval:
    """The data's sums must be exact. The largest of no pixels is dst's lowest finite value."""
    x = pipeline.source("src")
    counts = _pooled(np.ones([axis.extent for axis in axes]), axes)
    if alg == "max":
        lowest = pipeline.formats["dst"].lowest
        y = _gathered(x, lambda end: _pooled(end, axes, np.maximum, -np.inf))
        return y.map_ends(lambda end: np.where(counts, end, lowest))
    taps = math.prod(axis.taps for axis in axes)
    total = _gathered(x, lambda end: _pooled(end, axes))
    if not x.is_exact:
        total = total.widen(sum_ulps(taps) * pipeline.ulp * _pooled(x.magnitude, axes))
    return pipeline.tolerance.divide(total, counts if alg == "avg_exclude_padding" else taps)


def lrn(
    pipeline: Pipeline, size: int, alpha: float, beta: float, k: float, *, across: bool
) -> Interval:
    x, reach = pipeline.source("src"), (size - 1) // 2
    dims = x.low.shape
    sliding = [d == 1 if across else d > 1 for d in range(len(dims))]
    axes = [
        Axis(n, n, 2 * reach + 1, before=reach) if slides else Axis(n, n, 1)
        for n, slides in zip(dims, sliding, strict=True)
    ]
    terms = size ** sum(sliding)
    squares = _gathered(x.map(np.square, 0), lambda end: _pooled(end, axes))
    base = squares.map(lambda total: k + alpha * total / terms)
    base = base.widen(relative=(sum_ulps(terms) + FUNCTION_ULPS) * pipeline.ulp)
    divisor = rows.power(base, beta, pipeline.ulp)
    return rows.quotient(x, divisor).widen(relative=A_FEW_ULPS)


def _blend(extent: int, outputs: int, *, linear: bool) -> Array:
    """The weight of each pixel in each output. Their centres are at i + ½ and (o + ½) I / O."""
    centres = (2 * np.arange(outputs)[:, None] + 1) * extent / (2 * outputs)
    if not linear:
        return np.asarray(np.floor(centres) == np.arange(extent), np.float64)
    distances = np.abs(np.clip(centres, 0.5, extent - 0.5) - (np.arange(extent) + 0.5))
    return np.asarray(np.maximum(1 - distances, 0))


def resampling(pipeline: Pipeline, dims: Sequence[int], *, linear: bool) -> Interval:
    """`dims` are dst's. A linear blend allows for coordinates that are computed in f32."""
    x = pipeline.source("src")
    extents = x.low.shape

    def resampled(image: Array, d: int) -> Array:
        blend = _blend(extents[d], dims[d], linear=linear)
        return np.moveaxis(np.tensordot(blend, image, (1, d)), 0, d)

    y = _gathered(x, lambda end: functools.reduce(resampled, range(2, len(dims)), end))
    if not linear:
        return y
    ulps = sum(2 * extent + 4 for extent in extents[2:])
    return y.widen(ulps * pipeline.ulp * x.magnitude.max(initial=0))
