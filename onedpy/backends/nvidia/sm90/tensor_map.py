"""TMA tensor maps. A batch of matrices is described as a 3-D tensor, whatever its batch dims."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cuda.bindings import driver as cu

from onedpy.backends.gpu.gemm.mainloop import Mainloop, WeightsOrder
from onedpy.backends.nvidia import driver
from onedpy.backends.nvidia.gemm.architecture import PACKED_BOX_BYTES, SWIZZLE_BYTES
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.primitives.geometry import Slide, Window
from onedpy.primitives.problem import Unfolding
from onedpy.runtime.launch import Address, Block, Launch, pair
from onedpy.symbolic import gcd

RANK = 3
MAP_WORDS, MAP_ALIGNMENT = 16, 128
STRIDE_UNIT = 16
STRIDE_LIMIT = 2**40
COORDINATE_LIMIT = 2**31
PACKED_ELEMENT_BYTES = 8
"""A box is at most 256 elements wide, so packed weights are loaded as 64-bit elements."""
IM2COL_FIELD_BITS = (16, 8, 5)
"""The bits that an im2col map has for a corner or an offset, with 1, 2 or 3 spatial dims."""
MAX_TRAVERSAL_STRIDE = 8


def is_addressable(desc: MemoryDesc) -> bool:
    """Whether TMA can read the tensor with its last dim innermost."""
    strides = [_linear_stride(desc, d) for d in range(desc.rank)]
    if None in strides:
        return False
    *outer, inner = strides
    if (desc.dims[-1] > 1 and inner != 1) or (desc.dims[-2] > 1 and outer[-1] == 0):
        return False
    if desc.dtype.bits < 8 and any((size or 0) % 2 for size in (desc.dims[-1], *outer)):
        return False
    sizes = [desc.dtype.nbytes(stride or 0) for stride in outer]
    is_aligned = all(size % STRIDE_UNIT == 0 and size < STRIDE_LIMIT for size in sizes)
    return is_aligned and TmaTensor.of_src(desc).planes < COORDINATE_LIMIT


@dataclass(frozen=True)
class TmaTensor:
    """Planes of rows. The width and the strides of rows and planes are in bytes.

    The plane stride is the largest one that reaches every matrix of the batch.
    """

    width: int
    rows: int
    row_stride: int
    plane_stride: int
    planes: int
    batch_strides: tuple[int, ...]
    """The stride of each batch dim, in planes. It is 0 where the dim is broadcast."""

    @classmethod
    def of_src(cls, desc: MemoryDesc) -> TmaTensor:
        row_stride = desc.dtype.nbytes(_linear_stride(desc, -2) or 0)
        return cls._of(desc, desc.dtype.nbytes(desc.dims[-1]), desc.dims[-2], row_stride)

    @classmethod
    def of_weights(cls, desc: MemoryDesc, mainloop: Mainloop) -> TmaTensor:
        """A row is one column of K-major weights, or one warpgroup tile's columns of packed ones.

        Of N-major weights, it is all the columns at one index of K.
        """
        if mainloop.order is not WeightsOrder.PACKED:
            return cls.of_src(desc if mainloop.order is WeightsOrder.N_MAJOR else desc.mT)
        desc = mainloop.weights_layout(desc.dims)
        width = desc.dtype.nbytes(desc.axes[-1].stride)
        rows = ceil_div(desc.dims[-1], mainloop.arch.warpgroup_tile_n)
        return cls._of(desc, width, rows, width)

    @classmethod
    def _of(cls, desc: MemoryDesc, width: int, rows: int, row_stride: int) -> TmaTensor:
        strides = [desc.dtype.nbytes(_linear_stride(desc, d) or 0) for d in range(desc.rank - 2)]
        row_stride = row_stride or round_up(width, STRIDE_UNIT)
        plane = gcd(*strides) or row_stride
        steps = tuple(stride // plane for stride in strides)
        planes = 1 + sum(step * (n - 1) for step, n in zip(steps, desc.dims, strict=False))
        return cls(width, rows, row_stride, plane, planes, steps)


def encode(
    tensor_map: Address,
    address: Address,
    tensor: TmaTensor,
    box_rows: int,
    box_width: int = SWIZZLE_BYTES,
) -> Launch:
    """The launch that encodes an operand's tensor map at `tensor_map`.

    A box is swizzled over its whole width, except that of packed weights, which is not at all.
    """
    element, swizzle = 1, f"{box_width}B"
    if box_width == PACKED_BOX_BYTES:
        element, swizzle = PACKED_ELEMENT_BYTES, "NONE"
    return driver.native("cuTensorMapEncodeTiled")(
        tensor_map,
        int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element}")),
        RANK,
        address,
        Block([tensor.width // element, tensor.rows, tensor.planes]).at(),
        Block([tensor.row_stride, tensor.plane_stride]).at(),
        Block([pair(box_width // element, box_rows), 1]).at(),
        Block([pair(1, 1), 1]).at(),  # These are the element strides.
        *_options(swizzle),
    )


def has_im2col_map(window: Window) -> bool:
    """Whether the window's corners, offsets and strides fit the fields of an im2col tensor map."""
    limit = 1 << IM2COL_FIELD_BITS[len(window) - 1]
    corners = (corner for slide in window for corner in _corners(slide))
    fits = all(slide.span <= limit and slide.stride <= MAX_TRAVERSAL_STRIDE for slide in window)
    return fits and all(-limit <= 2 * corner < limit for corner in corners)


def src_row_bytes(src: Unfolding | None) -> int:
    """The width of a box of src: a swizzle atom, or half of one if taps end within those."""
    return math.gcd(src.image.dtype.nbytes(src.channels) if src else 0, SWIZZLE_BYTES)


def encode_im2col(tensor_map: Address, address: Address, src: Unfolding, box_rows: int) -> Launch:
    """The launch that encodes an image's tensor map, whose box is one tap of so many windows."""
    image, slides = src.image, src.window[::-1]
    outer = *range(image.desc.rank - 1, 1, -1), 0
    width = image.dtype.nbytes(image.dims[1])
    # A dim of 1 may have any stride, but the map takes only those that are aligned.
    strides = [image.dtype.nbytes(_linear_stride(image.desc, d) or 0) or width for d in outer]
    lower, upper = zip(*map(_corners, slides), strict=True)
    return driver.native("cuTensorMapEncodeIm2col")(
        tensor_map,
        int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
        image.desc.rank,
        address,
        Block([width, *(image.dims[d] for d in outer)]).at(),
        Block(strides).at(),
        _ints(lower),
        _ints(upper),
        src_row_bytes(src),
        box_rows,
        _ints([1, *(slide.stride for slide in slides), 1]),
        *_options(f"{src_row_bytes(src)}B"),
    )


def _corners(slide: Slide) -> tuple[int, int]:
    """How far the first taps of the outermost windows lie from the image's two ends."""
    return -slide.before, slide.after - slide.span + 1


def _ints(values: Sequence[int]) -> Address:
    """An array of signed 32-bit integers."""
    pairs = itertools.zip_longest(values[::2], values[1::2], fillvalue=0)
    return Block(pair(low % 2**32, high) for low, high in pairs).at()


def _options(swizzle: str) -> tuple[int, ...]:
    return (
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


def _linear_stride(desc: MemoryDesc, axis: int) -> int | None:
    """The one stride along an axis: 0 for a dim of 1, and None if the axis is blocked."""
    factors = desc.axes[axis].factors(desc.dims[axis])
    return None if len(factors) > 1 else sum(stride for _, stride in factors)
