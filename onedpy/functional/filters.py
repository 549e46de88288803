"""`convolution` and `deconvolution` in one call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import PostOps, chain_of, frozen, parameters, present
from onedpy.functional.products import product_type
from onedpy.functional.requests import (
    Chain,
    Shape,
    Tensors,
    attr_of,
    declared,
    dst_of,
    order_of,
    with_rank,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.checks import integer
from onedpy.primitives.convolution import ConvolutionOperation, DeconvolutionOperation, Options
from onedpy.primitives.geometry import Padding, PerDim, Window, per_dim
from onedpy.primitives.operation import Descs, Operation


def convolution(
    x: Any,
    weights: Any,
    bias: Any = None,
    strides: PerDim = 1,
    padding: Padding | str = 0,
    dilation: PerDim = 1,
    groups: int = 1,
    *,
    scales: Mapping[str, Any] | None = None,
    zero_points: Mapping[str, Any] | None = None,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute post_ops(x ⋆ weights + bias) in one primitive, as PyTorch's `conv1d` to `conv3d` do.

    Args:
        x: An array or a Memory, as for `matmul`, of [N, IC, *spatial]. The result has its memory
            order, and channels last is fastest.
        weights: [OC, IC / groups, *kernel]. `convolution_pd` can keep them in a faster layout.
        bias: [OC].
        strides, padding, dilation, groups: As for `convolution_pd`. The padding may also be
            "valid", which is none, or "same", which keeps the size if there is no stride.
        scales, zero_points: By tensor: "src" for x, "weights" and "dst". Each is a number, a vector
            with one for each channel, which for the weights is OC, or a tensor of the full rank.
        post_ops, dtype, out: As for `matmul`.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> x, w = np.uint8([[[1, 2, 3, 4]]]), np.int8([[[1, 1]], [[1, -1]]])
    >>> od.convolution(x, w, strides=2, scales={"weights": [0.5, 2]}).tolist()
    [[[1.5, 3.5], [-2.0, -2.0]]]
    """
    chain, operands = chain_of(post_ops, out)
    given = present(dst=out) | {"src": x, "weights": weights} | present(bias=bias)
    window = frozen((strides, padding, dilation, groups))
    request = ConvolutionRequest(dtype, chain, False, *window)
    return call(request, given | parameters(scales, zero_points) | operands)[0]


def deconvolution(
    x: Any,
    weights: Any,
    bias: Any = None,
    strides: PerDim = 1,
    padding: Padding = 0,
    output_padding: PerDim = 0,
    groups: int = 1,
    dilation: PerDim = 1,
    *,
    scales: Mapping[str, Any] | None = None,
    zero_points: Mapping[str, Any] | None = None,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute a transposed convolution, as PyTorch's `conv_transpose2d` does, but with OC first.

    Args:
        x, bias, scales, zero_points, post_ops, dtype, out: As for `convolution`.
        weights: [OC, IC / groups, *kernel], as in oneDNN. That is PyTorch's
            `weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)`.
        strides, padding, groups, dilation: As for `deconvolution_pd`.
        output_padding: The pixels to add at the end of each spatial dim.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.deconvolution(np.float32([[[1, 2]]]), np.float32([[[1, 10]]]), strides=2).tolist()
    [[[1.0, 10.0, 2.0, 20.0]]]
    """
    chain, operands = chain_of(post_ops, out)
    given = present(dst=out) | {"src": x, "weights": weights} | present(bias=bias)
    window = frozen((strides, padding, dilation, groups, output_padding))
    request = ConvolutionRequest(dtype, chain, True, *window)
    return call(request, given | parameters(scales, zero_points) | operands)[0]


@declared
class ConvolutionRequest(NamedTuple):
    dtype: Any
    post_ops: Chain
    transposed: bool
    strides: Any
    padding: Any
    dilation: Any
    groups: Any
    output_padding: Any = 0

    def results(self, given: Tensors) -> Tensors:
        src, weights = given["src"], given["weights"]
        window = self._options(src.shape, weights.shape).window
        image = src.shape[2:]
        sizes = [
            s.least_extent(n) if self.transposed else s.outputs(n)
            for s, n in zip(window, image, strict=True)
        ]
        if any(size < 1 for size in sizes):
            raise InvalidArgument(
                f"x has dims {src.shape}, from which this window and padding leave no pixels"
            )
        shape = src.shape[0], weights.shape[0], *sizes
        return dst_of(given, shape, self.dtype, product_type(given, self.post_ops), order_of(src))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        rank = descs["src"].rank

        def lifted(name: str, desc: MemoryDesc) -> MemoryDesc:
            if name.endswith(("_scales", "_zero_points")) and desc.rank == 1:
                channels = 0 if name.startswith("weights") else 1
                return desc.take([0 if d == channels else None for d in range(rank)])
            return desc if name == "bias" else with_rank(name, desc, rank)

        descs = {name: lifted(name, desc) for name, desc in descs.items()}
        kind = DeconvolutionOperation if self.transposed else ConvolutionOperation
        options = self._options(descs["src"].dims, descs["weights"].dims)
        tensors = {name: descs.get(name) for name in ("src", "weights", "dst", "bias")}
        return kind(attr_of(descs, post_ops=self.post_ops), options, **tensors), descs

    def _options(self, src: Shape, weights: Shape) -> Options:
        """Output padding is so much less padding after the image."""
        kernel = tuple(int(extent) for extent in weights)
        is_named = self.padding in ("same", "valid") and not self.transposed
        padding = 0 if is_named else self.padding
        window, groups = Options.of(
            len(src), kernel, self.strides, padding, self.dilation, self.groups
        )
        if is_named and self.padding == "same":
            if any(slide.stride > 1 for slide in window):
                raise InvalidArgument('with strides, give the padding in numbers and not as "same"')
            window = Window(s._replace(before=(s.span - 1) // 2, after=s.span // 2) for s in window)
        extra = per_dim("output_padding", self.output_padding, len(window))
        slides = (
            slide._replace(
                after=slide.after
                - integer("output_padding", n, 0, max(slide.stride, slide.dilation) - 1)
            )
            for slide, n in zip(window, extra, strict=True)
        )
        return Options(Window(slides), groups)
