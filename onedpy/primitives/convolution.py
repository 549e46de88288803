"""Convolution and deconvolution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import MAX_DIM, check_factors, checked_desc, integer
from onedpy.primitives.epilogue import Stage, affine, hoist_scales
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import Padding, PerDim, Shape, Window, spatial_rank
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.runtime.engine import Engine

NOMINAL_PIXELS = 1 << 20
"""While kernels are chosen, a runtime batch has no more images than hold so many pixels."""
ONLY_RUNTIME_DIMS = "only the batch and the image's size may be RUNTIME"


class Options(NamedTuple):
    window: Window
    groups: int

    @classmethod
    def of(
        cls,
        rank: int,
        weights: Shape,
        strides: PerDim,
        padding: Padding,
        dilation: PerDim,
        groups: int,
    ) -> Options:
        """Check a user's parameters, for a src of `rank` dims and weights of these."""
        if len(weights) != spatial_rank(rank) + 2:
            raise InvalidArgument(
                f"weights {weights} must be [OC, IC / groups, *kernel], of the rank of src, {rank}"
            )
        if RUNTIME in weights:
            raise InvalidArgument(f"weights are {weights}: {ONLY_RUNTIME_DIMS}")
        window = Window.of(rank, weights[2:], strides, padding, dilation)
        return cls(window, integer("groups", groups, 1, MAX_DIM))


class ConvolutionOperation(Operation):
    name = "convolution"
    has_images = True
    table = (
        Argument("src"),
        Argument("weights", parameter="w_md"),
        Argument("dst", Role.OUTPUT),
        Argument("bias", Role.BROADCAST, is_quantisable=False, is_optional=True),
    )
    options: Options
    image_and_result: ClassVar[tuple[str, str]] = ("src", "dst")
    """The tensor that the window slides over, and the one with a pixel for each of its places."""

    def check(self, dims: Dims) -> None:
        (window, groups), (image, result) = self.options, self.image_and_result
        if RUNTIME in (dims["src"][1], *dims["dst"][1:2]):
            raise InvalidArgument(
                f"src is {dims['src']} and dst {dims['dst']}: {ONLY_RUNTIME_DIMS}"
            )
        window.check(dims[image], dims[result], self.image_and_result)
        src, weights, dst = dims["src"], dims["weights"], dims["dst"]
        if src[1] != weights[1] * groups or weights[0] % groups:
            raise InvalidArgument(
                f"src {src} has {src[1]} channels in dim 1, and groups is {groups}: the weights "
                f"must be [OC, IC / groups, *kernel], where groups divides both, not {weights}"
            )
        if dst[1] != weights[0]:
            raise InvalidArgument(f"dst {dst} must have the OC of the weights {weights} in dim 1")
        if max(src[0], *weights[:2], weights[1] * window.taps) > MAX_DIM:
            raise InvalidArgument(
                f"src {src} and weights {weights}: the batch, the channels and the terms of a sum "
                "must each be below 2**31"
            )
        check_factors(self.name, self.tensors, self.attr.accumulation)

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        yield [("src", 0), ("dst", 0)]

    def derived_dims(self, dims: Dims, default: int) -> Dims:
        names = self.image_and_result
        completed = self.options.window.completed(dims[names[0]], dims[names[1]], default)
        if default != RUNTIME and self.tensors["src"].dims[0] == RUNTIME:
            fitting = NOMINAL_PIXELS // max(math.prod(completed[0][2:]), 1)
            batch = max(min(default, fitting), 1)
            completed = (batch, *completed[0][1:]), (batch, *completed[1][1:])
        return {**dims, **dict(zip(names, completed, strict=True))}

    def span(self, name: str, dims: Dims) -> tuple[int, ...]:
        return dims["dst"][1:2] if name == "bias" else dims["dst"]

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found = super().operand(name, descs)
        if found and name == "bias":
            return found.take([None, 0, *[None] * len(self.options.window)])
        return found

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        return MemoryDesc(desc.dims[1:2], desc.dtype) if name == "bias" else desc

    def lower(self, descs: Descs) -> Convolution:
        (window, groups), summed = self.options, range(1, descs["src"].rank)

        def factor(name: str, *in_dst: int) -> tuple[Quantized, tuple[Stage, ...]]:
            """The declared dims decide, so that every runtime shape has the same kind of sums."""
            declared = self.quantized(name, self.arguments)
            return hoist_scales(self.quantized(name, descs), summed, in_dst, like=declared)

        (src, by_src), (weights, by_weights) = factor("src"), factor("weights", 1, 0, *summed[1:])
        bias = affine(None, self.operand("bias", descs))
        fields = self.src_to_dst(descs, *by_src, *by_weights, *bias)
        fields["src"] = src
        return Convolution(
            **fields,
            weights=weights,
            window=window,
            groups=groups,
            transposed=self.image_and_result[0] == "dst",
            attr=self.attr,
        )


class DeconvolutionOperation(ConvolutionOperation):
    name = "deconvolution"
    image_and_result = ("dst", "src")


def convolution_pd(
    engine: Engine,
    src_md: MemoryDesc,
    w_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    bias_md: MemoryDesc | None = None,
    strides: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
    groups: int = 1,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(src ⋆ weights + bias), a cross-correlation in 1 to 3 dims.

    Args:
        engine: The engine to run on.
        src_md: "src", [N, IC, *spatial], of a float type or an integer type of 8 or 4 bits. N and
            the spatial dims may be RUNTIME. Channels last, which "any" gives, is fastest.
        w_md: "weights", [OC, IC / groups, *kernel], of such a type. They are fastest in the layout
            that "any" gives.
        dst_md: "dst", [N, OC, *spatial], of any type. Along each spatial dim it has
            (I + before + after − (K − 1) × dilation − 1) // stride + 1 pixels.
        attr: Scales and zero points of "src", "weights" and "dst", post-ops, and modes. A mask of 1
            gives each of the weights' OC a scale, and one of 2 each channel of src or dst.
        bias_md: "bias", [OC]. It is not scaled.
        strides, dilation: One number, or one for each spatial dim. A dilation of 1 is none.
        padding: Likewise, and a dim may have a pair of (before, after). It holds real zeros,
            whatever src's zero points.
        groups: The channels are divided into so many independent groups. IC is depthwise.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    Integer sums are exact, and dst is rounded once.

    >>> import numpy as np, onedpy as od
    >>> engine = od.Engine("cpu")
    >>> x, w = od.MemoryDesc((1, 1, 4), "f32"), od.MemoryDesc((1, 1, 3), "f32")
    >>> blur = od.convolution_pd(engine, x, w, x, padding=1).create()
    >>> y, args = od.Memory(x, engine), {"src": np.float32([[[1, 2, 3, 4]]])}
    >>> blur.execute(od.Stream(engine), args | {"weights": np.ones((1, 1, 3), "f4"), "dst": y})
    >>> y.numpy().tolist()
    [[[3.0, 6.0, 9.0, 7.0]]]
    """
    rank, weights = checked_desc("src_md", src_md).rank, checked_desc("w_md", w_md).dims
    options = Options.of(rank, weights, strides, padding, dilation, groups)
    descs = {"src": src_md, "weights": w_md, "dst": dst_md, "bias": bias_md}
    return describe(engine, ConvolutionOperation(attr, options, **descs), impl)


def deconvolution_pd(
    engine: Engine,
    src_md: MemoryDesc,
    w_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    bias_md: MemoryDesc | None = None,
    strides: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
    groups: int = 1,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe the adjoint of a convolution, which is also called a transposed convolution.

    Tap k of src's pixel i adds to dst's pixel i × stride − before + k × dilation.

    Args:
        engine: The engine to run on.
        src_md: "src", [N, IC, *spatial], as for `convolution_pd`.
        w_md: "weights", [OC, IC / groups, *kernel]. PyTorch has IC first, and divides OC instead.
        dst_md: "dst", [N, OC, *spatial], of a size that the same convolution would turn into src's.
            With a stride, several sizes are, so there is no output padding to give.
        attr, bias_md, strides, padding, dilation, groups, impl: As for `convolution_pd`. The
            padding is dst's.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine = od.Engine("cpu")
    >>> x, y = od.MemoryDesc((1, 1, 2), "f32"), od.Memory(od.MemoryDesc((1, 1, 4), "f32"), engine)
    >>> spread = od.deconvolution_pd(engine, x, x, y.desc, strides=2).create()
    >>> args = {"src": np.float32([[[1, 2]]]), "weights": np.float32([[[1, 10]]]), "dst": y}
    >>> spread.execute(od.Stream(engine), args)
    >>> y.numpy().tolist()
    [[[1.0, 10.0, 2.0, 20.0]]]
    """
    rank, weights = checked_desc("src_md", src_md).rank, checked_desc("w_md", w_md).dims
    options = Options.of(rank, weights, strides, padding, dilation, groups)
    descs = {"src": src_md, "weights": w_md, "dst": dst_md, "bias": bias_md}
    return describe(engine, DeconvolutionOperation(attr, options, **descs), impl)
