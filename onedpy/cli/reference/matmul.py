"""A matmul's sum over K with its bias, and the error that the sum may have."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onedpy.cli.reference.formats import BF16, F16, Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline
from onedpy.cli.reference.tolerance import A_FEW_ULPS, ULP, Stepwise, is_power_of_two

# Matrix units add fp8 products in about 14 bits, and may do so for 128 terms at a time.
_FP8_ULP, _FP8_TERMS = 2.0**-13, 128
_FPMATH_ULP = {"strict": 0.0, "tf32": 2.0**-10, "f16": 2.0**-10, "bf16": 2.0**-7, "any": 2.0**-7}
RELAXED_ACCUMULATION = ("relaxed", "any", "f16")


def experts_of_rows(offsets: Array, rows: int) -> Array:
    """The expert that owns each row. A row past the last offset gets the number of experts."""
    ends = np.maximum.accumulate(np.clip(offsets, 0, rows))
    return np.searchsorted(ends, np.arange(rows), side="right")


class _Factor:
    """src or weights."""

    def __init__(self, pipeline: Pipeline, name: str, k_axis: int) -> None:
        self.stored, self.format = pipeline.data[name], pipeline.formats[name]
        self.scales = pipeline.parameter(f"{name}_scales", self.stored.shape)
        self.zero_points = pipeline.parameter(f"{name}_zero_points", self.stored.shape)
        mask = 0 if self.scales is None else pipeline.parameters[f"{name}_scales"].mask
        self.is_scaled_along_k = bool(mask >> self.stored.ndim + k_axis & 1)

    def values(self, *, scaled: bool) -> Array:
        x = self.stored.astype(np.float64)
        if self.zero_points is not None:
            x -= self.zero_points
        if scaled and self.scales is not None:
            x *= self.scales
        return x

    def magnitudes(self, *, scaled: bool) -> Array:
        """Zero points may be applied as a correction after the sum, so they count in full."""
        x = np.abs(self.stored.astype(np.float64))
        if self.zero_points is not None:
            x += np.abs(self.zero_points)
        if scaled and self.scales is not None:
            x *= np.abs(self.scales)
        return x


def exact_sum(
    pipeline: Pipeline, multiply: Callable[[Array, Array], Array], fpmath: str, accumulation: str
) -> Interval:
    """Sums of products of src and weights that are exact in f32, unless a scale or a mode rounds.

    `multiply` forms them, as a matmul or a convolution does.
    """
    src, weights = _Factor(pipeline, "src", -1), _Factor(pipeline, "weights", -2)
    a, b = src.values(scaled=True), weights.values(scaled=True)
    x, relative = Interval.exactly(multiply(a, b)), 0.0
    if accumulation in RELAXED_ACCUMULATION:
        narrowest = ULP if accumulation == "relaxed" else F16.epsilon
        relative = max(narrowest, pipeline.formats["dst"].epsilon)
    scales = (pipeline.data.get(f"{name}_scales", 1) for name in ("src", "weights"))
    if all(is_power_of_two(values).all() for values in scales):
        return x.widen(relative * multiply(np.abs(a), np.abs(b))) if relative else x

    error = np.abs(b) * (relative + A_FEW_ULPS)
    if not src.format.is_integer and src.format != weights.format:
        # Dequantised weights may be rounded to the type in which src is multiplied.
        error += np.abs((src.format if fpmath == "strict" else BF16).convert(b) - b)
    return x.widen(multiply(np.abs(a), error))


@dataclass(frozen=True)
class Matmul:
    """The matmul of a pipeline's data, which is grouped if that has "offsets"."""

    pipeline: Pipeline
    fpmath: str = "strict"
    accumulation: str = "strict"
    has_matrix_units: bool = False

    def result(self) -> Interval:
        """The value that the first post-op is given."""
        pipeline, tolerance = self.pipeline, self.pipeline.tolerance
        if isinstance(tolerance, Stepwise):
            x = exact_sum(pipeline, self._multiply, self.fpmath, self.accumulation)
            return self._add_bias(x)
        src, weights = _Factor(pipeline, "src", -1), _Factor(pipeline, "weights", -2)
        x = self._add_bias(self._rounded_sum(src, weights))
        if pipeline.post_ops or "dst_scales" in pipeline.parameters:
            return tolerance.multiply(x, 1.0)  # an integer sum becomes an f32
        return x if pipeline.formats["dst"].name in ("s32", "f64") else x.or_in_f32()

    @cached_property
    def _experts(self) -> Array | None:
        """The expert of each row. Rows that have none, and are not written, borrow the last."""
        if (offsets := self.pipeline.data.get("offsets")) is None:
            return None
        experts = experts_of_rows(offsets, len(self.pipeline.data["src"]))
        return np.asarray(np.minimum(experts, len(offsets) - 1))

    def _by_row(self, by_expert: Array) -> Array:
        return by_expert if self._experts is None else by_expert.take(self._experts, 0, mode="clip")

    def _multiply(self, src: Array, weights: Array) -> Array:
        if self._experts is None:
            return np.asarray(src @ weights)
        product = np.empty((len(src), weights.shape[-1]))
        for expert in np.unique(self._experts):
            rows = self._experts == expert
            product[rows] = src[rows] @ weights[expert]
        return product

    def _add_bias(self, x: Interval) -> Interval:
        if "bias" not in self.pipeline.data:
            return x
        return self.pipeline.tolerance.add(x, self._by_row(self.pipeline.values("bias")))

    def _rounded_sum(self, src: _Factor, weights: _Factor) -> Interval:
        """The sum of any data. Scales are applied after it, unless some vary along K."""
        scaled = src.is_scaled_along_k or weights.is_scaled_along_k
        a, b = src.values(scaled=scaled), weights.values(scaled=scaled)
        x = Interval.exactly(self._multiply(a, b))
        if scaled or not (src.format.is_integer and weights.format.is_integer):
            a_size = src.magnitudes(scaled=scaled)
            size = self._multiply(a_size, weights.magnitudes(scaled=scaled))
            are_integers = not scaled and all((np.rint(v) == v).all() for v in (a, b))
            are_small = are_integers and size.max(initial=0) < 1 / _FP8_ULP
            x = x.widen(size * self._relative_error(src, weights, are_small_integers=are_small))
            if src.format is F16 and weights.format.bits < 16:  # weights may become f16 subnormals
                x = x.widen(a_size.sum(-1, keepdims=True) * F16.smallest / 2)
        if not scaled and src.scales is not None:
            x = self.pipeline.tolerance.scale(x, src.scales)
        if not scaled and weights.scales is not None:
            scales = weights.scales if self._experts is None else self._by_row(weights.scales[:, 0])
            x = self.pipeline.tolerance.scale(x, scales)
        return x

    def _relative_error(self, src: _Factor, weights: _Factor, *, are_small_integers: bool) -> float:
        """The worst error of a float sum, as a fraction of the sum of its terms' magnitudes."""
        k: int = src.stored.shape[-1]
        if src.format.bits == 64:
            return (k + 4) * src.format.epsilon
        has_scales = src.scales is not None or weights.scales is not None
        error = 0.0 if are_small_integers and not has_scales else (k + 4) * ULP
        for factor in (src, weights):
            # fpmath applies to a factor that is f32, or is dequantised into f32 before the product.
            is_dequantized = factor.zero_points is not None or factor.is_scaled_along_k
            if factor.format.name == "f32" or is_dequantized:
                error += _FPMATH_ULP[self.fpmath]
        if src.format.bits == 16 and weights.format.bits < 16:
            error += src.format.epsilon / 2  # dequantised weights may be rounded to src's type
        is_relaxed = self.accumulation in RELAXED_ACCUMULATION
        is_fp8 = src.format.bits <= 8 and not src.format.is_integer
        if self.has_matrix_units and is_fp8 and not are_small_integers:
            error += (k if is_relaxed else min(k, _FP8_TERMS)) * _FP8_ULP
        if is_relaxed:
            narrowest = 0 if self.accumulation == "relaxed" else F16.epsilon
            dst = self.pipeline.formats["dst"]
            error += k * max(src.format.epsilon, dst.epsilon, narrowest) / 2
        return error
