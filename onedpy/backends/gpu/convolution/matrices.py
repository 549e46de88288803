"""A convolution's tensors as a batch of matrices, one for each group.

dst is [groups, pixels, channels], where the pixels are those of all the images. K runs over the
taps, and within each tap over the group's channels.
"""

from __future__ import annotations

import math
from dataclasses import replace

from onedpy.backends.gpu.gemm.architecture import CHUNK_BYTES
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Axis, Factor, Tag, merged, round_up
from onedpy.primitives.geometry import Shape, channels_last
from onedpy.primitives.operand import Operand, mapped
from onedpy.primitives.problem import Matmul

CHUNK_BITS = 8 * CHUNK_BYTES
ROW_ALIGNMENT_BITS = 256
"""Rows that start at multiples of this are read in place, and fastest, by every matmul."""


def pixels(dims: Shape) -> int:
    return dims[0] * math.prod(dims[2:])


def row_pitch(k: int, dtype: DataType) -> int:
    return round_up(k, ROW_ALIGNMENT_BITS // dtype.bits)


def matrices(name: str, dims: Shape, dtype: DataType, strides: Shape) -> Operand:
    return Operand(name, MemoryDesc.from_axes(dims, dtype, [Axis(stride) for stride in strides]))


def as_matrices(operand: Operand, dims: Shape, groups: int) -> Operand | None:
    """An operand that broadcasts against an image of these dims, if one stride spans its pixels."""
    desc, axes = operand.desc, range(len(dims))
    is_grouped = any(operand.varies(d) and operand.group(d) > 1 for d in axes)
    if not desc.strides or desc.is_padded or is_grouped:
        return None
    strides = [desc.strides[d] if operand.varies(d) else 0 for d in axes]
    runs = merged(Factor(dims[d], strides[d]) for d in reversed(axes) if d != 1)
    if len(runs) > 1:
        return None
    row_stride = runs[0].stride if runs else 0
    batch, columns = (groups, dims[1] // groups) if operand.varies(1) else (1, 1)
    shape = batch, pixels(dims) if row_stride else 1, columns
    return matrices(operand.name, shape, desc.dtype, (columns * strides[1], row_stride, strides[1]))


def as_rows(image: Operand, groups: int) -> Operand | None:
    """An image as matrices, if it has its channels last."""
    found = as_matrices(image, image.dims, groups)
    return found if found and found.has_plain_rows and found.dims[1] == pixels(image.dims) else None


def weights_layout(dims: Shape, dtype: DataType, channels: int, row_taps: int) -> MemoryDesc:
    """Weights with zeros up to so many channels for each tap, and so many taps for each row."""
    if row_taps != dims[-1]:
        blocks = (), (Factor(channels, 1),), *[()] * (len(dims) - 3), (Factor(row_taps, channels),)
        return MemoryDesc(dims, dtype, Tag((0, *range(2, len(dims)), 1), blocks))
    dense, k = channels_last(dims, dtype, channels), channels * math.prod(dims[2:])
    if not dense.strides or k == row_pitch(k, dtype):
        return dense
    return MemoryDesc(dims, dtype, strides=(row_pitch(k, dtype), *dense.strides[1:]))


def weights_matrices(weights: Operand, groups: int) -> Operand:
    """Weights in a `weights_layout`, as [groups, K, channels]."""
    desc = weights.desc
    k, columns = math.prod(desc.padded_dims[1:]), desc.dims[0] // groups
    pitch = desc.axes[0].stride
    return matrices(weights.name, (groups, k, columns), desc.dtype, (columns * pitch, 1, pitch))


def with_rows(matmul: Matmul, rows: int) -> Matmul:
    """The same matmul over another number of rows, which may be RUNTIME."""

    def resized(operand: Operand) -> Operand:
        if not operand.varies(-2):
            return operand
        (batch, _, columns), desc = operand.dims, operand.desc
        return replace(operand, desc=desc.from_axes((batch, rows, columns), desc.dtype, desc.axes))

    return replace(mapped(matmul, resized), weights=matmul.weights)
