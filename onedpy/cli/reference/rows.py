"""Softmax, the norms, reduction and sum, each with the error that its sums may have."""

import math
from collections.abc import Mapping

import numpy as np

from onedpy.cli.reference.formats import F32, Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline
from onedpy.cli.reference.tolerance import F32_MIN_NORMAL, FUNCTION_ULPS, sum_ulps

NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")
REDUCTIONS = ("max", "min", "sum", "mul", "mean", *NORMS)


def softmax(pipeline: Pipeline, axis: int, *, log: bool) -> Interval:
    x, ulp = pipeline.source("src"), pipeline.ulp
    largest = x.high.max(axis, keepdims=True, initial=-np.inf)
    # An exponent is rounded as the largest is subtracted, and again as it is taken to base 2.
    exponents = x.map_ends(lambda end: end - largest).widen(relative=2 * ulp)
    exponents = exponents.widen(FUNCTION_ULPS * ulp)
    totals = exponents.map_ends(lambda end: np.exp(end).sum(axis, keepdims=True))
    totals = totals.widen(relative=sum_ulps(x.low.shape[axis]) * ulp)
    logs = Interval(exponents.low - np.log(totals.high), exponents.high - np.log(totals.low))
    if log:
        return logs.widen(relative=FUNCTION_ULPS * ulp)
    return logs.map_ends(np.exp).widen(np.where(x.high == -np.inf, 0, F32_MIN_NORMAL))


def with_residual(pipeline: Pipeline) -> Interval:
    """What a layer norm normalises, which is also its "residual_dst" before that is rounded."""
    x = pipeline.source("src")
    if "residual" not in pipeline.data:
        return x
    total = x.map_ends(lambda end: end + pipeline.values("residual"))
    return total.widen(relative=pipeline.ulp)


def layer_norm(pipeline: Pipeline, eps: float, *, rms: bool) -> Interval:
    x = with_residual(pipeline)
    last = x.low.ndim - 1
    return _affine(pipeline, _normalized(pipeline, x, (last,), eps, rms=rms), last)


def batch_norm(pipeline: Pipeline, eps: float) -> Interval:
    x = pipeline.source("src")
    return _affine(pipeline, _normalized(pipeline, x, (0, *range(2, x.low.ndim)), eps), 1)


def group_norm(pipeline: Pipeline, groups: int, eps: float) -> Interval:
    x = pipeline.source("src")
    dims = x.low.shape
    y = _normalized(pipeline, x.reshape((dims[0], groups, -1)), (2,), eps)
    return _affine(pipeline, y.reshape(dims), 1)


def _normalized(
    pipeline: Pipeline, x: Interval, axes: tuple[int, ...], eps: float, *, rms: bool = False
) -> Interval:
    """The statistics are those in the pipeline's data, if it has a "variance"."""
    ulp, kept = pipeline.ulp, [1 if d in axes else n for d, n in enumerate(x.low.shape)]
    given = {
        name: Interval.exactly(pipeline.values(name).reshape(kept))
        for name in ("mean", "variance")
        if name in pipeline.data
    }
    if not rms:
        mean = given.get("mean") or _mean(x, axes, ulp)
        x = Interval(x.low - mean.high, x.high - mean.low).widen(ulp * mean.magnitude)
    variance = given.get("variance") or _mean(x.map(np.square, 0), axes, ulp)
    deviation = variance.map_ends(lambda end: np.sqrt(np.maximum(end, 0) + _as_held(pipeline, eps)))
    return quotient(x, deviation).widen(relative=FUNCTION_ULPS * ulp)


def _affine(pipeline: Pipeline, y: Interval, axis: int) -> Interval:
    """Apply whichever of "gamma" and "beta" there are, along an axis."""
    tolerance, shape = pipeline.tolerance, (-1, *[1] * (y.low.ndim - axis - 1))
    if "gamma" in pipeline.data:
        y = tolerance.multiply(y, pipeline.values("gamma").reshape(shape))
    if "beta" in pipeline.data:
        y = tolerance.add(y, pipeline.values("beta").reshape(shape))
    return y


def weighted_sum(pipeline: Pipeline, factors: Mapping[str, float]) -> Interval:
    """The sum of these inputs, each times its factor."""
    terms = [pipeline.tolerance.scale(pipeline.source(n), np.array(f)) for n, f in factors.items()]
    stacked = Interval.concatenate([term.map_ends(lambda end: end[None]) for term in terms], 0)
    return _sum(stacked, (0,), pipeline.ulp).reshape(terms[0].low.shape)


def reduction(
    pipeline: Pipeline, axes: tuple[int, ...], alg: str, p: float, eps: float
) -> Interval:
    is_integer = pipeline.formats["src"].is_integer and not (
        pipeline.parameters or pipeline.post_ops
    )
    is_exact = is_integer and alg in ("max", "min", "sum")
    x = pipeline.dequantized("src", via_f32=False) if is_exact else pipeline.source("src")
    ulp = pipeline.ulp
    match alg:
        case "max":
            y = _reduced(x, axes, np.maximum, -np.inf)
        case "min":
            y = _reduced(x, axes, np.minimum, np.inf)
        case "sum":
            y = _sum(x, axes, 0 if is_exact else ulp)
        case "mean":
            y = _mean(x, axes, ulp)
        case "mul":
            y = _product(x, axes, ulp)
        case _:
            y = _norm(x, axes, ulp, alg, _as_held(pipeline, p), _as_held(pipeline, eps))
    return y if pipeline.formats["dst"].name == "f64" or is_exact else y.or_in_f32()


def _as_held(pipeline: Pipeline, number: float) -> float:
    """A parameter in the type that the primitive computes in."""
    return number if pipeline.is_double else float(F32.convert(number))


def _reduced(x: Interval, axes: tuple[int, ...], join: np.ufunc, identity: float) -> Interval:
    y = x.map_ends(lambda end: join.reduce(end, axes, keepdims=True, initial=identity))
    return Interval(y.low, y.high, np.broadcast_to(x.known, x.low.shape).all(axes, keepdims=True))


def _count(x: Interval, axes: tuple[int, ...]) -> int:
    return math.prod(x.low.shape[axis] for axis in axes)


def _sum(x: Interval, axes: tuple[int, ...], ulp: float) -> Interval:
    """Quarters whose magnitudes sum to less than 2**22 have no error, in any order."""
    size = x.magnitude.sum(axes, keepdims=True)
    are_quarters = ((x.low == x.high) & (x.low * 4 % 1 == 0)).all(axes, keepdims=True)
    error = np.where(are_quarters & (size < 2**22), 0, sum_ulps(_count(x, axes)) * ulp * size)
    return _reduced(x, axes, np.add, 0).widen(error)


def _mean(x: Interval, axes: tuple[int, ...], ulp: float) -> Interval:
    return _sum(x, axes, ulp).map_ends(lambda end: end / _count(x, axes)).widen(relative=2 * ulp)


def _product(x: Interval, axes: tuple[int, ...], ulp: float) -> Interval:
    """The data must keep every partial product within f32's range."""
    sizes = _reduced(x.map(np.abs, 0), axes, np.multiply, 1)
    sign: Array = np.sign(x.low + x.high).prod(axes, keepdims=True)
    return sizes.map(lambda v: sign * v).widen(relative=sum_ulps(_count(x, axes)) * ulp)


def _norm(
    x: Interval, axes: tuple[int, ...], ulp: float, alg: str, p: float, eps: float
) -> Interval:
    total = _sum(power(x.map(np.abs, 0), p, ulp), axes, ulp)
    join = np.maximum if alg.endswith("max") else np.add
    total = total.map_ends(lambda end: join(end, eps)).widen(relative=ulp)
    return total if "power" in alg else power(total, 1 / p, ulp)


def quotient(x: Interval, divisor: Interval) -> Interval:
    """The exact bounds of a division by positive numbers."""
    return x.map(lambda v: v / divisor.low).hull(x.map(lambda v: v / divisor.high))


def power(x: Interval, p: float, ulp: float) -> Interval:
    """A power may be taken as exp(p log x), whose error grows with that exponent."""
    if p == 1:
        return x
    y = x.map(lambda end: end**p)
    ulps = 1 if p == 2 else FUNCTION_ULPS + 2 * np.abs(np.log(y.high + F32_MIN_NORMAL))
    return y.widen(ulps * ulp * y.high)
