"""The cases of PReLU, shuffle, concat, sum, batch and group norm, and inner product.

Each gives its own float64 result, in `before_post_ops`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

import onedpy as od
from onedpy.cli.reference import functions, matmul, rows
from onedpy.cli.reference.formats import F32
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Parameter
from tests.support.cases import Param
from tests.support.layers import Layer, Side
from tests.support.layouts import Tensor


@dataclass(frozen=True, kw_only=True)
class ChannelNorm(Layer):
    """A group norm, or without `groups` a batch norm. The other fields are arguments' types."""

    groups: int | None = None
    eps: float = 1e-5
    gamma: str | None = "f32"
    beta: str | None = "f32"
    stats: str | None = None

    def sides(self, tensors):
        sides = {"gamma": self.gamma, "beta": self.beta, "mean": self.stats, "variance": self.stats}
        return {name: dtype and Side("b", dtype) for name, dtype in sides.items()}

    def tensors(self, shape):
        tensors = super().tensors(shape)
        for name in ("mean", "variance") if self.stats and self.groups else ():
            tensors[name] = Tensor((tensors["src"].dims[0], self.groups), self.stats)
        return tensors

    def describe(self, engine, descs, **common):
        options = {"gamma_md": descs.get("gamma"), "beta_md": descs.get("beta"), "eps": self.eps}
        stats = descs.get("mean")
        if self.groups:
            options["groups"] = self.groups
            stats = stats and od.MemoryDesc((descs["src"].dims[0], self.groups), self.stats)
        options |= {"global_stats": bool(stats), "stats_md": stats}
        make = od.group_norm_pd if self.groups else od.batch_norm_pd
        return make(engine, descs["src"], descs["dst"], **options, **common)

    def before_post_ops(self, pipeline, engine_kind):
        if not pipeline.data["src"].size:
            return pipeline.source("src")
        if self.groups:
            return rows.group_norm(pipeline, self.groups, self.eps)
        return rows.batch_norm(pipeline, self.eps)


@dataclass(frozen=True, kw_only=True)
class Shuffle(Layer):
    groups: int
    axis: int = 1

    def describe(self, engine, descs, **common):
        options = {"groups": self.groups, "axis": self.axis}
        return od.shuffle_pd(engine, descs["src"], descs["dst"], **options, **common)

    def before_post_ops(self, pipeline, engine_kind):
        x = _moved(self, pipeline, "src")
        channels = x.low.shape[self.axis]
        order = np.arange(channels).reshape(self.groups, channels // self.groups).T.ravel()
        parts = (np.broadcast_to(part, x.low.shape) for part in (x.low, x.high, x.known))
        return Interval(*(part.take(order, self.axis) for part in parts))


def _moved(case, pipeline, name):
    return pipeline.dequantized(name, via_f32=case.dtype(name) != case.dtype("dst"))


@dataclass(frozen=True)
class Slopes(Layer):
    """PReLU. Shapes are "SRC:WEIGHTS"."""

    MAIN = ("src", "weights", "dst")

    def main_dims(self, src, weights):
        return src, weights, src

    def letters(self, name, dims):
        pairs = zip(super().letters(name, dims), dims, strict=True)
        return ["1" if name == "weights" and n == 1 else letter for letter, n in pairs]

    def describe(self, engine, descs, **common):
        return od.prelu_pd(engine, *map(descs.get, self.MAIN), **common)

    def before_post_ops(self, pipeline, engine_kind):
        x, w = pipeline.source("src"), pipeline.source("weights")
        low, high = (functions.leaky_relu(pipeline.tolerance, x, end) for end in (w.low, w.high))
        return low.hull(high)


@dataclass(frozen=True)
class Sources(Layer):
    """`types` and `layouts` name each source, and then dst."""

    @property
    def MAIN(self):
        return "src", *(f"src_{i}" for i in range(1, self.types.count(":"))), "dst"

    def main_descs(self, descs):
        return [descs[name] for name in self.MAIN[:-1]], descs["dst"]


@dataclass(frozen=True, kw_only=True)
class Concat(Sources):
    """Shapes are those of the sources, as in "2x3:2x5"."""

    axis: int = 1

    def main_dims(self, *sources):
        dst = list(sources[0])
        dst[self.axis] = sum(dims[self.axis] for dims in sources)
        return *sources, tuple(dst)

    def describe(self, engine, descs, **common):
        return od.concat_pd(engine, *self.main_descs(descs), axis=self.axis, **common)

    def before_post_ops(self, pipeline, engine_kind):
        sources = [_moved(self, pipeline, name) for name in self.MAIN[:-1]]
        return Interval.concatenate(sources, self.axis)


@dataclass(frozen=True, kw_only=True)
class WeightedSum(Sources):
    factors: tuple | None = None

    def main_dims(self, dims):
        return [dims] * len(self.MAIN)

    def describe(self, engine, descs, **common):
        return od.sum_pd(engine, *self.main_descs(descs), scales=self.factors, **common)

    def before_post_ops(self, pipeline, engine_kind):
        names = self.MAIN[:-1]
        factors = self.factors or [1.0] * len(names)
        held = factors if pipeline.is_double else F32.convert(factors).tolist()
        return rows.weighted_sum(pipeline, dict(zip(names, held, strict=True)))


@dataclass(frozen=True, kw_only=True)
class InnerProduct(Layer):
    """Shapes are "SRC:OC". The weights' OC has the letter O."""

    MAIN = ("src", "weights", "dst")

    bias: Param | None = None

    def main_dims(self, src, outputs):
        return src, (*outputs, *src[1:]), (src[0], *outputs)

    def letters(self, name, dims):
        letters = super().letters(name, dims)
        return {"src": letters, "weights": f"O{letters[1:]}", "dst": "aO"}[name]

    def dst_params(self):
        return super().dst_params() | ({"bias": self.bias} if self.bias else {})

    def describe(self, engine, descs, **common):
        main = map(descs.get, self.MAIN)
        return od.inner_product_pd(engine, *main, bias_md=descs.get("bias"), **common)

    def before_post_ops(self, pipeline, engine_kind):
        """A matmul of the flattened tensors, with a scale and a zero point for every term."""
        data, parameters = dict(pipeline.data), dict(pipeline.parameters)
        for name in (name for name in pipeline.data if name.startswith(("src", "weights"))):
            values, tensor = pipeline.values(name), name.split("_")[0]
            if name != tensor and math.prod(values.shape[1:]) != 1:
                dims = pipeline.data[tensor].shape
                values = np.broadcast_to(pipeline.parameter(name, dims), dims)
            values = values.reshape(len(values), math.prod(values.shape[1:]))
            data[name] = values.T if tensor == "weights" else values
            if name != tensor:
                mask = sum(1 << d for d, n in enumerate(data[name].shape) if n != 1)
                parameters[name] = Parameter(mask, (1, 1))
        flat = replace(pipeline, data=data, parameters=parameters)
        return matmul.Matmul(flat, "strict", "strict", engine_kind in ("cuda", "hip")).result()
