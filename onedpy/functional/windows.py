"""`max_pool`, `avg_pool`, `lrn` and `resample` in one call."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import frozen, present
from onedpy.functional.requests import (
    Shape,
    Tensors,
    declared,
    dst_of,
    float_type,
    like_src,
    order_of,
    own_type,
)
from onedpy.primitives import resampling
from onedpy.primitives.checks import flag, integer, one_of, real
from onedpy.primitives.geometry import (
    MAX_EXTENT,
    Padding,
    PerDim,
    Slide,
    Window,
    per_dim,
    spatial_rank,
)
from onedpy.primitives.lrn import LrnOperation, LrnOptions
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.pooling import PoolingOperation, PoolingOptions

FIXED_ONE = 2**44
"""A request holds a scale factor in fixed point, in which this is 1."""
MAX_DENOMINATOR = 10**6
"""A scale factor is read as the nearest fraction that has no larger denominator."""


def max_pool(
    x: Any,
    kernel: PerDim,
    strides: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    *,
    ceil_mode: bool = False,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute the largest value of each window of an image. It skips the padding, and keeps NaN.

    Args:
        x: An array or a Memory, as for `matmul`, of [N, C, *spatial] with 1 to 3 spatial dims. The
            result has its memory order, and channels last is fastest.
        kernel: The window's size: one number, or one for each spatial dim.
        strides, dilation: Likewise. By default the strides are the kernel's size.
        padding: Likewise, and a dim may have a pair of (before, after).
        ceil_mode: Keep a last window that starts in the image but ends beyond the padding.
        dtype: The result's type. By default it is x's.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.max_pool(np.int8([[[1, 5, 2, 3, 4]]]), 2, ceil_mode=True).tolist()
    [[[5, 3, 4]]]
    """
    window = frozen((kernel, strides, padding, dilation))
    request = PoolingRequest(dtype, True, False, ceil_mode, *window)
    return call(request, present(dst=out) | {"src": x})[0]


def avg_pool(
    x: Any,
    kernel: PerDim | None = None,
    strides: PerDim | None = None,
    padding: Padding = 0,
    *,
    dilation: PerDim = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute the mean of each window of an image.

    Args:
        x, strides, padding, dilation, ceil_mode, out: As for `max_pool`.
        kernel: As for `max_pool`. By default it is the whole image.
        count_include_pad: Whether the padding's zeros count among a window's values. It must be
            False if there is padding and `ceil_mode` adds a window.
        dtype: The result's type. By default it is x's float type of 16 bits or more, or else f32.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> x = np.float32([[[1, 5, 2, 4]]])
    >>> od.avg_pool(x, 2).tolist(), od.avg_pool(x).tolist()
    ([[[3.0, 3.0]]], [[[3.0]]])
    """
    window = frozen((kernel, strides, padding, dilation))
    request = PoolingRequest(dtype, False, count_include_pad, ceil_mode, *window)
    return call(request, present(dst=out) | {"src": x})[0]


def lrn(
    x: Any,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    alg: str = "across_channels",
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute x × (k + alpha × the mean of x² around x)^−beta, the local response normalisation.

    Args:
        x: An array or a Memory, as for `matmul`, of [N, C, *spatial]. The result has its order.
        size, alpha, beta, k, alg: As for `lrn_pd`. With an odd size, the default alg gives
            PyTorch's `local_response_norm`.
        dtype: The result's type. By default it is x's float type of 16 bits or more, or else f32.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.lrn(np.float32([[1, 1, 0]]), size=3, alpha=3, beta=1, k=2).tolist()
    [[0.25, 0.25, 0.0]]
    """
    return call(LrnRequest(dtype, alg, size, alpha, beta, k), present(dst=out) | {"src": x})[0]


def resample(
    x: Any,
    size: PerDim | None = None,
    scale_factor: float | Sequence[float] | None = None,
    *,
    alg: str = "nearest",
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Resize an image, so that the result covers just the same area.

    Args:
        x: An array or a Memory, as for `matmul`, of [N, C, *spatial] with 1 to 3 spatial dims. The
            result has its memory order.
        size: The result's spatial dims: one number, or one for each. By default they are `out`'s.
        scale_factor: Instead of `size`, what x's are multiplied by, before they are rounded down.
            It only chooses the size, as with PyTorch's `recompute_scale_factor=True`.
        alg: nearest, which is PyTorch's "nearest-exact", or linear, in any number of dims.
        dtype: The result's type. By default nearest keeps x's, and linear gives x's float type of
            16 bits or more, or else f32.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> x = np.float32([[[0, 4]]])
    >>> od.resample(x, 4).tolist(), od.resample(x, scale_factor=2, alg="linear").tolist()
    ([[[0.0, 0.0, 4.0, 4.0]]], [[[0.0, 1.0, 3.0, 4.0]]])
    """
    # A tracer hides floats from `results`, which needs them for the shape, so they become integers.
    given = frozen(scale_factor)
    factors = () if given is None else given if isinstance(given, tuple) else (given,)
    fixed = [operator.index(int(real("scale_factor", f, least=0) * FIXED_ONE)) for f in factors]
    request = ResamplingRequest(dtype, alg, frozen(size), tuple(fixed) or None)
    return call(request, present(dst=out) | {"src": x})[0]


@declared
class PoolingRequest(NamedTuple):
    dtype: Any
    is_max: bool
    count_include_pad: bool
    ceil_mode: bool
    kernel: Any
    strides: Any
    padding: Any
    dilation: Any

    def results(self, given: Tensors) -> Tensors:
        src = given["src"]
        # The mean of a whole image needs no window, which would fix the size for a tracer.
        if (self.kernel, self.padding, self.is_max) == (None, 0, False):
            shape = (*src.shape[:2], *[1] * spatial_rank(len(src.shape)))
        else:
            window = self._options(src.shape).window
            shape = (*src.shape[:2], *window.outputs(src.shape[2:]))
            window.check(src.shape, shape, ("x", "the result"))
        dtype = own_type(src) if self.is_max else float_type(src.dtype)
        return dst_of(given, shape, self.dtype, dtype, order_of(src))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        return PoolingOperation(None, self._options(given["src"].shape), **descs), descs

    def _options(self, shape: Shape) -> PoolingOptions:
        is_global = self.kernel is None and not self.is_max
        kernel = [int(extent) for extent in shape[2:]] if is_global else self.kernel
        strides = kernel if self.strides is None else self.strides
        window = longer = Window.of(len(shape), kernel, strides, self.padding, self.dilation)
        if flag("ceil_mode", self.ceil_mode):
            longer = Window(map(_with_last_window, window, shape[2:]))
        if self.is_max:
            return PoolingOptions("max", longer)
        is_padded = any(slide.before or slide.after > 0 for slide in window)
        if not (flag("count_include_pad", self.count_include_pad) and is_padded):
            return PoolingOptions("avg_exclude_padding", longer)
        if longer != window:
            raise InvalidArgument(
                "ceil_mode adds a window that is partly in the padding and partly beyond it: pass "
                "count_include_pad=False, or give all the padding as (before, after)"
            )
        return PoolingOptions("avg_include_padding", window)


def _with_last_window(slide: Slide, extent: int) -> Slide:
    """With the padding for one more window, if pixels are left over and it starts among those."""
    left_over = (extent + slide.before + slide.after - slide.span) % slide.stride
    if not left_over or slide.outputs(extent) * slide.stride >= extent + slide.before:
        return slide
    return slide._replace(after=slide.after + slide.stride - int(left_over))


@declared
class LrnRequest(NamedTuple):
    dtype: Any
    alg: str
    size: int
    alpha: float
    beta: float
    k: float

    def results(self, given: Tensors) -> Tensors:
        return like_src(given, self.dtype)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        options = LrnOptions.of(self.alg, self.size, self.alpha, self.beta, self.k)
        return LrnOperation(None, options, **descs), descs


@declared
class ResamplingRequest(NamedTuple):
    dtype: Any
    alg: str
    size: Any
    scale_factor: tuple[int, ...] | None

    def results(self, given: Tensors) -> Tensors:
        src = given["src"]
        dtype = own_type(src) if self.alg == "nearest" else float_type(src.dtype)
        shape = (*src.shape[:2], *self._image(given))
        return dst_of(given, shape, self.dtype, dtype, order_of(src))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        alg = one_of("alg", self.alg, resampling.ALGORITHMS)
        return resampling.ResamplingOperation(None, alg, **descs), descs

    def _image(self, given: Tensors) -> Iterable[int]:
        shape = given["src"].shape
        rank = spatial_rank(len(shape))
        if self.size is None and self.scale_factor is None and "dst" in given:
            return given["dst"].shape[2:]
        if self.size is not None and self.scale_factor is None:
            return (integer("size", n, 0, MAX_EXTENT) for n in per_dim("size", self.size, rank))
        if self.scale_factor is None or self.size is not None:
            raise InvalidArgument("give either size or scale_factor")
        # The float nearest to 0.7 is a little less, but 10 pixels are meant to become 7.
        each = self.scale_factor * rank if len(self.scale_factor) == 1 else self.scale_factor
        factors = (Fraction(x, FIXED_ONE) for x in per_dim("scale_factor", each, rank))
        ratios = (factor.limit_denominator(MAX_DENOMINATOR) for factor in factors)
        return (n * r.numerator // r.denominator for n, r in zip(shape[2:], ratios, strict=True))
