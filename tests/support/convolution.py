"""The case of a convolution or a deconvolution, and its sums in float64."""

from dataclasses import dataclass

import numpy as np

import onedpy as od
from onedpy.cli.reference import windows
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.tolerance import ULP
from tests.support.cases import Case
from tests.support.layouts import Tensor
from tests.support.windows import axes_of

PARAMETERS = "zero_points", "scales"
FP8_ULP, FP8_TERMS = 2.0**-13, 128  # Matrix units add so many fp8 products in about 14 bits.


@dataclass(frozen=True, kw_only=True)
class Convolution(Case):
    """Shapes are "SRC:WEIGHTS". `runtime` takes "N" for the batch, and "I" for the image's size.

    `bias` is its type. A window parameter is one number, or one entry for each spatial dim.
    """

    MAIN = ("src", "weights", "dst")

    bias: str | None = None
    strides: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    transposed: bool = False

    def axes(self, src, weights):
        return axes_of(self, src, weights[2:], self.transposed)

    def main_dims(self, src, weights):
        spatial = (a.extent if self.transposed else a.places for a in self.axes(src, weights))
        return src, weights, (src[0], weights[0], *spatial)

    def runtime_axes(self, name, dims):
        letters = "" if name == "weights" else "N-III"[: len(dims)]
        return [axis for axis, letter in enumerate(letters) if letter in self.runtime]

    def tensors(self, shape):
        tensors = super().tensors(shape)
        return tensors | (
            {"bias": Tensor(tensors["dst"].dims[1:2], self.bias)} if self.bias else {}
        )

    def pd(self, engine, shape, impl=None):
        descs = self.descs(shape)
        return (od.deconvolution_pd if self.transposed else od.convolution_pd)(
            engine,
            *(descs[name] for name in self.MAIN),
            self.attr(descs),
            bias_md=descs.get("bias"),
            **{name: getattr(self, name) for name in ("strides", "padding", "dilation", "groups")},
            impl=impl,
        )

    def before_post_ops(self, pipeline, engine_kind):
        """Integer sums are exact. Any other has the worst error of its number of terms."""
        factors, is_exact = [], True
        for name in ("src", "weights"):
            x, format = pipeline.values(name), pipeline.formats[name]
            zeros, scales = (pipeline.parameter(f"{name}_{k}", x.shape) for k in PARAMETERS)
            factors.append(
                (x - (0 if zeros is None else zeros)) * (1 if scales is None else scales)
            )
            is_exact &= format.is_integer and scales is None
        src, weights = factors
        axes = list(self.axes(src.shape, weights.shape))

        def convolve(a, b):
            return windows.convolve(a, b, axes, self.groups, transposed=self.transposed)

        x, types = Interval.exactly(convolve(src, weights)), pipeline.formats
        terms = np.prod(weights.shape[1:])
        if types["src"].is_integer and types["weights"].is_integer:
            error = 0 if is_exact else (4 + terms * self._scales_vary_in_a_sum()) * ULP
        else:
            error = (terms + 4) * (pipeline.ulp if types["src"].bits == 64 else ULP)
            if types["src"].bits == 8 and engine_kind in ("cuda", "hip"):
                error += min(terms, FP8_TERMS) * FP8_ULP
        x = x.widen(error * convolve(np.abs(src), np.abs(weights)))
        if self.bias:
            x = pipeline.tolerance.add(x, pipeline.values("bias").reshape(-1, *[1] * len(axes)))
        if pipeline.post_ops or "dst_scales" in pipeline.parameters:
            return pipeline.tolerance.multiply(x, 1.0)  # An integer sum becomes an f32.
        return x if types["dst"].name in ("s32", "f64") else x.or_in_f32()

    def _scales_vary_in_a_sum(self):
        params = (self.scales[name] for name in ("src", "weights") if name in self.scales)
        return any(param.axes not in (0, ()) for param in params)
