"""--ip: an inner product, which sums over the channels and every pixel."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import descriptor
from onedpy.cli.bench.descriptor import Descriptor
from onedpy.cli.bench.products import LAYER_FLAGS, Layer
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference.formats import Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


class InnerProduct(Layer):
    name = "ip"
    flags: ClassVar = LAYER_FLAGS

    @staticmethod
    def parse_shape(text: str) -> tuple[Descriptor]:
        return descriptor.parse(text, "mb2ic64oc32", required=("ic", "oc"))

    def lay_out(self, *shapes: Descriptor) -> dict[str, Tensor]:
        (given,) = shapes
        src, outputs = given.dims("i", self.case["mb"]), given.values["oc"]
        return self.with_bias(self.factors_and_dst(src, (outputs, *src[1:]), (src[0], outputs)))

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        src, weights, dst = descs["src"], descs["weights"], descs["dst"]
        return od.inner_product_pd(engine, src, weights, dst, attr, bias_md=descs.get("bias"))

    def reference(self, pipeline: Pipeline) -> Interval:
        def multiply(src: Array, weights: Array) -> Array:
            summed = range(1, src.ndim)
            return np.tensordot(src, weights, (summed, summed))

        return self.biased_sums(pipeline, multiply)
