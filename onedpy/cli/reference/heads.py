"""Attention, rotary embedding, and the scatter that appends to a cache."""

from dataclasses import dataclass

import numpy as np

from onedpy.cli.reference.formats import F16, F32, Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline
from onedpy.cli.reference.tolerance import FUNCTION_ULPS, sum_ulps

_SCORES_AT_ONCE = 1 << 18
_DEVIATIONS = 4  # of errors that are each at their bound, which is about 9 of real roundings


@dataclass(frozen=True)
class Attention:
    """The attention of a pipeline's data, which may have a "mask", "sinks" and "key_lengths"."""

    pipeline: Pipeline
    scale: float | None = None
    causal: str | None = None
    """Which corner the diagonal meets: "top_left" or "bottom_right"."""
    window: int | None = None
    softcap: float | None = None
    has_matrix_units: bool = False
    """Whether probabilities and a dequantised cache may be rounded to a query's 16-bit type."""

    def result(self, chosen: Array | None = None) -> Interval:
        """The value before the post-ops. `chosen`, [B, H, Sq], limits it to some queries."""
        data = self.pipeline.data
        rows, (_, kv_heads, keys, width) = data["query"].shape[:3], data["value"].shape
        chosen = np.ones(rows, bool) if chosen is None else chosen
        lengths = np.clip(data.get("key_lengths", [keys] * rows[0]), 0, keys).astype(int)
        y, error = np.zeros((2, *rows, width))
        group = rows[1] // kv_heads
        for b, shared in np.ndindex(rows[0], kv_heads):
            heads, queries = chosen[b, shared * group : (shared + 1) * group].nonzero()
            if not len(heads):
                continue
            cache = [self._read(name, b, shared, slice(lengths[b])) for name in ("key", "value")]
            step = _SCORES_AT_ONCE // max(keys, 1) + 1
            for first in range(0, len(heads), step):
                at = b, shared * group + heads[first : first + step], queries[first : first + step]
                y[at], error[at] = self._attend(at, *cache)
        is_unbounded = np.isfinite(y) & ~np.isfinite(error)
        return Interval.exactly(y).widen(error).unknown_at(~chosen[..., None] | is_unbounded)

    @property
    def _narrow_ulp(self) -> float:
        query = self.pipeline.formats["query"]
        return query.epsilon if self.has_matrix_units and query.bits == 16 else 0.0

    def _cache_ulp(self, name: str) -> float:
        """The error of bringing the key or the value, and its scale, to the query's type."""
        formats = self.pipeline.formats
        fits = formats[name].bits <= 8 or formats[name] == formats["query"]
        return 0.0 if fits and f"{name}_scales" not in formats else self._narrow_ulp

    def _read(self, name: str, *at: int | slice | Array) -> tuple[Array, Array]:
        """Some rows of a tensor, dequantised, and a bound on each element's error."""
        pipeline, stored = self.pipeline, self.pipeline.data[name]
        zero_points, scales = (
            default if found is None else np.broadcast_to(found, stored.shape)[at]
            for kind, default in (("zero_points", 0.0), ("scales", 1.0))
            for found in [pipeline.parameter(f"{name}_{kind}", stored.shape)]
        )
        x = (stored[at].astype(np.float64) - zero_points) * scales
        # Zero points may be applied as a correction after the sum, so they count in full.
        return x, 2 * pipeline.ulp * (np.abs(x) + np.abs(zero_points * scales))

    def _scores(
        self, at: tuple[int, Array, Array], key: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """The scores of some queries, with −∞ for hidden keys, and a bound on their errors."""
        (q, q_error), (k, k_error) = self._read("query", *at), key
        data, ulp, (length, size) = self.pipeline.data, self.pipeline.ulp, k.shape
        scale = size**-0.5 if self.scale is None else self.scale
        scores = scale * (q @ k.T)
        error = np.abs(q) @ k_error.T + (q_error + sum_ulps(size) * ulp * np.abs(q)) @ np.abs(k).T
        error *= abs(scale)
        if rounding := self._cache_ulp("key") / 2:  # of a key's scale, and of each of its elements
            spread = _DEVIATIONS * abs(scale) * np.sqrt(q**2 @ k.T**2)
            error += rounding * (np.abs(scores) + spread)
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
            # Kernels for 16-bit types may use the hardware's tanh, which has f16's precision.
            error += FUNCTION_ULPS * ulp * self.softcap
            error += min(self._narrow_ulp, F16.epsilon / 2) * np.abs(scores)
        rows = data["query"].shape[:3]
        if "mask" in data:
            scores += np.broadcast_to(data["mask"], (*rows, data["key"].shape[2]))[at][:, :length]
        if self.causal:
            own = at[2][:, None] + (0 if self.causal == "top_left" else length - rows[2])
            age = own - np.arange(length)
            scores[(age < 0) | (age >= (self.window or np.inf))] = -np.inf
        return scores, np.where(np.isfinite(scores), error + 2 * ulp * np.abs(scores), 0)

    def _attend(
        self, at: tuple[int, Array, Array], key: tuple[Array, Array], value: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """The results of some queries that share a key and a value, and a bound on their errors."""
        (scores, score_error), (v, v_error) = self._scores(at, key), value
        data, ulp = self.pipeline.data, self.pipeline.ulp
        sinks = data["sinks"][at[1], None] if "sinks" in data else -np.inf
        largest = np.maximum(scores.max(1, keepdims=True, initial=-F32.largest), sinks)
        weights = np.exp(scores - largest)
        total = weights.sum(1, keepdims=True) + np.exp(sinks - largest)
        total[total == 0] = np.inf  # A query that sees no key gives zeros.
        y = weights @ v / total

        score_error += (FUNCTION_ULPS + sum_ulps(len(v)) + 2 * np.abs(largest)) * ulp
        score_error += self._narrow_ulp / 2 + self._cache_ulp("value")
        slack = np.where(weights > 0, weights * np.expm1(score_error), 0)
        if self._narrow_ulp:  # The least weights are subnormal in f16.
            slack += (weights > 0) * self.pipeline.formats["query"].smallest / 2
        # What the weights' errors have in common scales the sum and the total. The rest goes either
        # way, so it adds up as a root of squares.
        common = 2 * np.abs(y) * slack.sum(1, keepdims=True)
        error = common + _DEVIATIONS * np.sqrt(slack**2 @ v**2) + weights @ v_error
        return y, error / total


def rotary(pipeline: Pipeline, *, interleaved: bool) -> Interval:
    """Each pair is a complex number, which is multiplied by cos + i sin."""
    x = pipeline.source("src")
    turns = pipeline.values("cos") + 1j * pipeline.values("sin")
    if (positions := pipeline.data.get("positions")) is not None:
        is_inside = (positions >= 0) & (positions < len(turns))
        turns = np.pad(turns, [(0, 1), (0, 0)])[np.where(is_inside, positions, -1).astype(int)]
    pair = np.arange(turns.shape[-1])
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    y, error = (x.low + x.high) / 2, (x.high - x.low) / 2 + 2 * pipeline.ulp * x.magnitude
    turned = (y[..., real] + 1j * y[..., imaginary]) * turns
    spread = (error[..., real] + 1j * error[..., imaginary]) * np.abs(turns.real)
    spread += (error[..., imaginary] + 1j * error[..., real]) * np.abs(turns.imag)
    low, high = x.low.copy(), x.high.copy()
    for places, part in ((real, np.real), (imaginary, np.imag)):
        low[..., places], high[..., places] = part(turned - spread), part(turned + spread)
    return Interval(low, high)


def scatter_sources(indices: Array, src_dims: tuple[int, ...], rows: int) -> Array:
    """For each row of a scatter's dst, the last row of src that names it, or −1: […, rows, 1]."""
    sources = np.full((*src_dims[:-2], rows, 1), -1)
    for (*outer, row), index in np.ndenumerate(np.broadcast_to(indices, src_dims[:-1])):
        if 0 <= index < rows:
            sources[(*outer, int(index))] = row
    return sources
