"""The geometry of a window that slides over an image, as convolution and pooling have it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME, Factor, Tag
from onedpy.primitives.checks import integer

Shape: TypeAlias = tuple[int, ...]
PerDim: TypeAlias = int | Sequence[int]
"""One number for all the spatial dims, or one for each."""
Padding: TypeAlias = int | Sequence[int | Sequence[int]]
"""Likewise, and a dim may have a pair of (before, after)."""

MAX_SPATIAL_RANK = 3
MAX_EXTENT = 2**30
"""The limit on a padded image and on a window, along each dim. Coordinates then fit 32 bits."""
NOMINAL_EXTENT = 16
"""The most outputs that stand in for a runtime spatial dim, while kernels are compiled."""


class Slide(NamedTuple):
    """A window along one dim. Tap k of output o reads o × stride − before + k × dilation."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    """It is negative if the last window ends before the image does."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, extent: int) -> int:
        """The places that the window takes in an image of this extent."""
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def least_extent(self, outputs: int) -> int:
        """The smallest image in which the window takes so many places."""
        return (outputs - 1) * self.stride + self.span - self.before - self.after

    def reads_padding(self, extent: int) -> bool:
        end = (self.outputs(extent) - 1) * self.stride - self.before + self.span
        return self.before > 0 or end > extent


class Window(tuple[Slide, ...]):
    """A `Slide` for each spatial dim, outermost first."""

    __slots__ = ()

    @classmethod
    def of(
        cls, rank: int, kernel: PerDim, strides: PerDim, padding: Padding, dilation: PerDim
    ) -> Window:
        """Check a user's parameters, for an image of `rank` dims with the batch and channels."""
        count = spatial_rank(rank)
        positive = (
            [integer(what, n, 1, MAX_EXTENT) for n in per_dim(what, value, count)]
            for what, value in (("kernel", kernel), ("strides", strides), ("dilation", dilation))
        )
        pads = map(_before_and_after, per_dim("padding", padding, count))
        return cls(Slide(k, s, d, *pad) for k, s, d, pad in zip(*positive, pads, strict=True))

    @property
    def kernel(self) -> Shape:
        return tuple(slide.taps for slide in self)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads just the pixel at its own place."""
        return all((s.taps, s.stride, s.before, s.after) == (1, 1, 0, 0) for s in self)

    def outputs(self, image: Shape) -> Shape:
        """The spatial dims of the result, for an image of these spatial dims."""
        pairs = zip(self, image, strict=True)
        return tuple(RUNTIME if n == RUNTIME else slide.outputs(n) for slide, n in pairs)

    def reads_padding(self, image: Shape) -> bool:
        """Whether any tap may lie outside an image of these spatial dims."""
        return any(
            slide.before > 0 or slide.after > 0 if n == RUNTIME else slide.reads_padding(n)
            for slide, n in zip(self, image, strict=True)
        )

    def check(self, image: Shape, result: Shape, names: tuple[str, str] = ("src", "dst")) -> None:
        """Raise unless sliding over `image` gives `result`. Both are [N, C, *spatial]."""
        if len(image) != len(result) or image[0] != result[0]:
            raise InvalidArgument(
                f"{names[0]} {image} and {names[1]} {result} must have one rank and one batch"
            )
        for slide, n in zip(self, image[2:], strict=True):
            padded = n + slide.before + slide.after
            if n != RUNTIME and not slide.span <= padded <= MAX_EXTENT:
                raise InvalidArgument(
                    f"{names[0]} {image} has a dim of {padded} with its padding: that must be "
                    f"from the window's span of {slide.span} to {MAX_EXTENT}"
                )
        if (expected := self.outputs(image[2:])) != result[2:]:
            raise InvalidArgument(
                f"{names[0]} {image} gives spatial dims of {expected} with this window, "
                f"but {names[1]} is {result}"
            )

    def completed(self, image: Shape, result: Shape, default: int) -> tuple[Shape, Shape]:
        """The two tensors' dims, with each runtime spatial dim derived from the other's.

        Where both are unknown, the result's becomes `default`, which may itself be RUNTIME.
        """
        extents, outputs = list(image), list(result)
        for d, slide in enumerate(self, 2):
            if extents[d] == RUNTIME:
                wanted = min(default, NOMINAL_EXTENT) if outputs[d] == RUNTIME else outputs[d]
                extents[d] = RUNTIME if wanted == RUNTIME else max(slide.least_extent(wanted), 1)
            if outputs[d] == RUNTIME and extents[d] != RUNTIME:
                outputs[d] = slide.outputs(extents[d])
        return tuple(extents), tuple(outputs)


def along(dim: int, dims: Shape, dtype: DataType, block: int = 1) -> MemoryDesc:
    """A dense layout with this dim innermost, and padded with zeros to a multiple of `block`."""
    padding, axes = (Factor(block, 1),) if dims[dim] % block else (), range(len(dims))
    blocks = tuple(padding if d == dim else () for d in axes)
    return MemoryDesc(dims, dtype, Tag((*(d for d in axes if d != dim), dim), blocks))


channels_last = partial(along, 1)


def spatial_rank(rank: int) -> int:
    if not 1 <= rank - 2 <= MAX_SPATIAL_RANK:
        raise InvalidArgument(
            f"src has {rank} dims: an image is [N, C] and 1 to {MAX_SPATIAL_RANK} spatial dims"
        )
    return rank - 2


def per_dim(what: str, value: Any, count: int) -> Sequence[Any]:
    """A user's number or sequence, as one entry for each of `count` spatial dims."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, numbers.Number):
        return [value] * count
    if isinstance(value, str) or not isinstance(value, Sequence) or len(value) != count:
        pairs = ", which may be a pair as in [(2, 0)]" * (what == "padding")
        raise InvalidArgument(
            f"{what} must be one number, or one entry for each of the {count} spatial dims"
            f"{pairs}, not {value!r}"
        )
    return list(value)


def _before_and_after(padding: Any) -> tuple[int, int]:
    is_pair = isinstance(padding, Sequence) and len(padding) == 2
    before, after = padding if is_pair else (padding, padding)
    return (
        integer("padding", before, 0, MAX_EXTENT),
        integer("padding", after, -MAX_EXTENT, MAX_EXTENT),
    )
