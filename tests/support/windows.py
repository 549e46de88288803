"""The cases of pooling, LRN and resampling."""

import math
from dataclasses import dataclass

import onedpy as od
from onedpy.cli.reference import windows
from onedpy.cli.reference.tolerance import sum_ulps
from tests.support.layers import Layer


def axes_of(case, src, kernel, transposed=False):
    """The reference's view of a case's window, along each spatial dim."""
    values = kernel, case.strides, case.dilation, case.padding
    each = (v if isinstance(v, tuple) else (v,) * len(src[2:]) for v in values)
    for n, taps, stride, dilation, pad in zip(src[2:], *each, strict=True):
        before, after = pad if isinstance(pad, tuple) else (pad, pad)
        excess = (taps - 1) * dilation + 1 - before - after
        extent = n * stride - 1 + excess if transposed else n
        places = (extent - excess) // stride + 1
        yield windows.Axis(extent, places, taps, stride, dilation, before)


@dataclass(frozen=True, kw_only=True)
class Pooling(Layer):
    """A window parameter is one number, or a tuple with one entry for each spatial dim."""

    alg: str = "max"
    kernel: object = 3
    strides: object = 2
    padding: object = 1
    dilation: object = 1

    def axes(self, src):
        return axes_of(self, src, self.kernel)

    def main_dims(self, src):
        return src, (*src[:2], *(axis.places for axis in self.axes(src)))

    def describe(self, engine, descs, **common):
        options = {n: getattr(self, n) for n in ("alg", "kernel", "strides", "padding", "dilation")}
        return od.pooling_pd(engine, descs["src"], descs["dst"], **options, **common)

    def before_post_ops(self, pipeline, engine_kind):
        """The reference takes sums to be exact, which those of random floats are not."""
        src = pipeline.source("src")
        axes = list(self.axes(src.low.shape))
        result = windows.pooling(pipeline, axes, self.alg)
        if self.alg == "max" or pipeline.formats["src"].bits <= 8:
            return result
        terms = math.prod(axis.taps for axis in axes)
        return result.widen(sum_ulps(terms) * pipeline.ulp * src.magnitude.max(initial=0))


@dataclass(frozen=True, kw_only=True)
class Lrn(Layer):
    alg: str = "across_channels"
    size: int = 5
    alpha: float = 0.75
    beta: float = 0.75
    k: float = 1.5

    def describe(self, engine, descs, **common):
        options = {name: getattr(self, name) for name in ("alg", "size", "alpha", "beta", "k")}
        return od.lrn_pd(engine, descs["src"], descs["dst"], **options, **common)

    def before_post_ops(self, pipeline, engine_kind):
        numbers = self.size, self.alpha, self.beta, self.k
        return windows.lrn(pipeline, *numbers, across=self.alg == "across_channels")


@dataclass(frozen=True, kw_only=True)
class Resampling(Layer):
    """`factors` give dst's spatial dims from src's."""

    factors: tuple
    alg: str = "nearest"

    def main_dims(self, src):
        return src, (
            *src[:2],
            *(math.ceil(n * x) for n, x in zip(src[2:], self.factors, strict=True)),
        )

    def describe(self, engine, descs, **common):
        return od.resampling_pd(engine, descs["src"], descs["dst"], alg=self.alg, **common)

    def before_post_ops(self, pipeline, engine_kind):
        _, dims = self.main_dims(pipeline.data["src"].shape)
        return windows.resampling(pipeline, dims, linear=self.alg == "linear")
