"""Pooling: the largest or the mean of each window of an image."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import checked_desc, one_of
from onedpy.primitives.geometry import Padding, PerDim, Slide, Window
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.taps import Sliding
from onedpy.primitives.windows import Pooling
from onedpy.runtime.engine import Engine

ALGORITHMS = ("max", "avg_include_padding", "avg_exclude_padding")


class PoolingOptions(NamedTuple):
    alg: str
    window: Window


class PoolingOperation(Operation):
    name = "pooling"
    has_images = True
    table = (Argument("src"), Argument("dst", Role.OUTPUT, layout_like="src"))
    options: PoolingOptions

    def check(self, dims: Dims) -> None:
        src, dst = dims["src"], dims["dst"]
        self.options.window.check(src, dst)
        if src[1] != dst[1]:
            raise InvalidArgument(f"src {src} and dst {dst} must have the same channels")

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        return ([("src", d), ("dst", d)] for d in range(2))

    def derived_dims(self, dims: Dims, default: int) -> Dims:
        src, dst = self.options.window.completed(dims["src"], dims["dst"], default)
        return {"src": src, "dst": dst}

    def lower(self, descs: Descs) -> Pooling:
        (alg, window), fields, image = self.options, self.src_to_dst(descs), descs["src"].dims[2:]
        counts_taps = alg != "avg_include_padding" and window.reads_padding(image)
        may_be_empty = counts_taps and any(map(_may_miss, window, image))
        return Pooling(
            **fields,
            taps=(None, None, *map(Sliding, window)),
            is_max=alg == "max",
            divisor=None if counts_taps else float(window.taps),
            empty=(_lowest(descs["dst"].dtype) if alg == "max" else 0) if may_be_empty else None,
            batch_invariant=self.attr.batch_invariant,
        )


def _may_miss(slide: Slide, extent: int) -> bool:
    """Whether some window may have all its taps in the padding."""
    return max(slide.before, slide.after) >= slide.span or extent < slide.dilation


def _lowest(dtype: DataType) -> float:
    return int(dtype.min) if dtype.is_integer else dtype.min


def pooling_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    alg: str,
    kernel: PerDim,
    strides: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(the largest or the mean of each window of src), channel by channel.

    Args:
        engine: The engine to run on.
        src_md: "src", [N, C, *spatial], with 1 to 3 spatial dims. "any" gives channels last.
        dst_md: "dst", [N, C, *spatial]. Along each spatial dim it has
            (I + before + after − (K − 1) × dilation − 1) // stride + 1 pixels.
        attr: Scales and zero points of "src" and "dst", and post-ops.
        alg: max, which skips the padding and keeps NaN; avg_include_padding, which divides by the
            kernel's size; or avg_exclude_padding, which divides by the taps inside the image.
        kernel: The window's taps: one number, or one for each spatial dim.
        strides, dilation: Likewise. By default the strides are the kernel's size.
        padding: Likewise, and a dim may have a pair of (before, after).
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: `alg` is unknown, or the dims or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    A window that lies wholly in the padding gives 0, or for max the lowest of dst's type.

    >>> import numpy as np, onedpy as od
    >>> engine, x, y = od.Engine("cpu"), np.float32([[[1, 5, 2, 3]]]), np.empty((1, 1, 2), "f4")
    >>> descs = od.MemoryDesc(x.shape, "f32"), od.MemoryDesc(y.shape, "f32")
    >>> halve = od.pooling_pd(engine, *descs, alg="max", kernel=2).create()
    >>> halve.execute(od.Stream(engine), {"src": x, "dst": y})
    >>> y.tolist()
    [[[5.0, 3.0]]]
    """
    rank = checked_desc("src_md", src_md).rank
    window = Window.of(rank, kernel, kernel if strides is None else strides, padding, dilation)
    options = PoolingOptions(one_of("alg", alg, ALGORITHMS), window)
    return describe(engine, PoolingOperation(attr, options, src=src_md, dst=dst_md), impl)
