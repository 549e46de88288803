"""The NumPy reference of convolution and deconvolution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from onedpy.backends.cpu.reference import Evaluation, Reference
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import Array
from onedpy.memory.layout import ceil_div
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import Slide, channels_last
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Arithmetic


class Overlap(NamedTuple):
    """Along one dim, the window's places at which a tap is within the image, and its pixels."""

    tap: int
    places: slice
    pixels: slice


def _overlaps(slide: Slide, extent: int, places: int) -> Iterator[Overlap]:
    for tap in range(slide.taps):
        shift = tap * slide.dilation - slide.before
        first = max(ceil_div(-shift, slide.stride), 0)
        stop = min(ceil_div(extent - shift, slide.stride), places)
        if first < stop:
            pixels = slice(first * slide.stride + shift, stop * slide.stride + shift, slide.stride)
            yield Overlap(tap, slice(first, stop), pixels)


def convolve(problem: Convolution, run: Evaluation) -> None:
    """Add up one matmul for each tap, in f64, which holds integer sums exactly.

    No image is unfolded, so no array is larger than a tensor. Each image is a matmul of its own,
    so its bits do not depend on the batch.
    """
    groups, inputs, outputs = problem.groups, problem.group_inputs, problem.group_outputs
    src, weights = (run.dequantize(tensor, np.float64) for tensor in problem.inputs)
    batch, src_extents, dst_extents = len(src), src.shape[2:], run.dims[2:]
    src = src.reshape(batch, groups, inputs, *src_extents)
    weights = weights.reshape(groups, outputs, inputs, *problem.window.kernel)
    sums: Array = np.zeros((batch, groups, outputs, *dst_extents))

    extents = (dst_extents, src_extents) if problem.transposed else (src_extents, dst_extents)
    for overlaps in product(*map(_overlaps, problem.window, *extents)):
        tap, places, pixels = zip(*overlaps, strict=True)
        read, written = (places, pixels) if problem.transposed else (pixels, places)
        terms, target = src[..., *read], sums[..., *written]
        columns = terms.reshape(batch, groups, inputs, math.prod(terms.shape[3:]))
        target += (np.ascontiguousarray(weights[..., *tap]) @ columns).reshape(target.shape)

    if problem.arithmetic is Arithmetic.INTEGER:
        sums = np.clip(sums, -(2.0**62), 2.0**62)
    run.apply_epilogue(sums.reshape(run.dims).astype(run.dtype))


class ReferenceConvolution(Reference):
    function = convolve

    def layout(self, operand: Operand) -> MemoryDesc:
        """Channels last, so that a network's layers agree whichever implementation runs each."""
        return channels_last(operand.dims, operand.dtype)
