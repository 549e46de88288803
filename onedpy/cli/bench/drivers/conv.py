"""--conv: a convolution in 1 to 3 dims, which may have groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import descriptor, grammar
from onedpy.cli.bench.descriptor import WINDOW, Descriptor, window_options
from onedpy.cli.bench.flags import Flag
from onedpy.cli.bench.grammar import Unsupported
from onedpy.cli.bench.products import LAYER_FLAGS, Layer
from onedpy.cli.bench.tensor import Tensor, mask_of
from onedpy.cli.reference import windows
from onedpy.cli.reference.formats import Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


@dataclass(frozen=True)
class _GroupedWeights(Tensor):
    """Weights of [OC, ...], whose tag or strides are oneDNN's, for [G, OC / G, ...]."""

    groups: int = 1

    def desc(self, *, at_creation: bool = False) -> od.MemoryDesc:
        dims = self.groups, self.dims[0] // self.groups, *self.dims[1:]
        grouped = Tensor(dims, self.format, self.tag, self.strides).desc()
        try:
            return grouped.reshape(self.dims)
        except od.InvalidArgument:
            raise Unsupported("weights whose groups do not merge with their OC") from None


class Convolution(Layer):
    name = "conv"
    # onedpy has no Winograd kernels, and every algorithm has the same result.
    flags: ClassVar = {
        **LAYER_FLAGS,
        "alg": Flag(grammar.algorithm(("direct", "wino", "auto")), "direct"),
    }
    is_transposed: ClassVar = False

    @staticmethod
    def parse_shape(text: str) -> tuple[Descriptor]:
        example = "g2mb2ic16ih8oc16kh3ph1"
        return descriptor.parse(
            text, example, required=("ic", "oc"), optional={"g": None}, spatial=WINDOW
        )

    def lay_out(self, *shapes: Descriptor) -> dict[str, Tensor]:
        (given,) = shapes
        self.axes = given.axes(transposed=self.is_transposed)
        self.has_groups = given.values["g"] is not None
        self.groups: int = given.values["g"] if self.has_groups else 1
        src, outputs = given.dims("i", self.case["mb"]), given.values["oc"]
        if not self.groups or src[1] % self.groups or outputs % self.groups:
            raise od.InvalidArgument(f"g{self.groups} does not divide ic{src[1]} and oc{outputs}")
        dims = outputs, src[1] // self.groups, *(axis.taps for axis in self.axes)
        size = (axis.extent if self.is_transposed else axis.places for axis in self.axes)
        tensors = self.factors_and_dst(src, dims, (src[0], outputs, *size))
        if self.has_groups and not (weights := tensors["weights"]).is_any:
            tensors["weights"] = _GroupedWeights(**vars(weights), groups=self.groups)
        return self.with_bias(tensors)

    def parameter_mask(self, owner: str, policy: str) -> int:
        """Grouped weights have a bit for G and one for OC / G, which together are onedpy's OC."""
        if owner != "weights" or not self.has_groups or policy == "per_oc":
            return super().parameter_mask(owner, policy)
        dims = self.tensors[owner].dims
        mask = mask_of(policy, len(dims) + 1)
        leading = enumerate((self.groups, dims[0] // self.groups))
        bits = {mask >> d & 1 for d, extent in leading if extent > 1}
        if len(bits) > 1:
            raise Unsupported("a mask with only one of the weights' G and OC")
        return mask >> 2 << 1 | max(bits, default=0)

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        make = od.deconvolution_pd if self.is_transposed else od.convolution_pd
        main, options = (descs["src"], descs["weights"], descs["dst"]), window_options(self.axes)
        return make(engine, *main, attr, bias_md=descs.get("bias"), groups=self.groups, **options)

    def reference(self, pipeline: Pipeline) -> Interval:
        def convolve(src: Array, weights: Array) -> Array:
            axes, groups = self.axes, self.groups
            return windows.convolve(src, weights, axes, groups, transposed=self.is_transposed)

        return self.biased_sums(pipeline, convolve)
