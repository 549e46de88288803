"""TMA tensor maps. Each input is described as a 3-D tensor, however many batch dims it has."""

from __future__ import annotations

from dataclasses import dataclass

from cuda.bindings import driver as cu

from onedpy.backends.gpu.gemm.mainloop import Mainloop, WeightsOrder
from onedpy.backends.nvidia import driver
from onedpy.backends.nvidia.gemm.architecture import PACKED_BOX_BYTES, SWIZZLE_BYTES
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.runtime.launch import Address, Block, Launch, pair
from onedpy.symbolic import gcd

RANK = 3
MAP_WORDS, MAP_ALIGNMENT = 16, 128
STRIDE_UNIT = 16
STRIDE_LIMIT = 2**40
COORDINATE_LIMIT = 2**31
PACKED_ELEMENT_BYTES = 8
"""A box is at most 256 elements wide, so packed weights are loaded as 64-bit elements."""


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
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


def _linear_stride(desc: MemoryDesc, axis: int) -> int | None:
    """The one stride along an axis: 0 for a dim of 1, and None if the axis is blocked."""
    factors = desc.axes[axis].factors(desc.dims[axis])
    return None if len(factors) > 1 else sum(stride for _, stride in factors)
