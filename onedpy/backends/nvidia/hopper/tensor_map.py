"""The inputs as TMA sees them: planes of rows, whatever their batch dims are."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass

from cuda.bindings import driver as cu

from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.driver import check
from onedpy.backends.nvidia.hopper.arguments import linear_stride
from onedpy.backends.nvidia.hopper.method import ATOM_BYTES, PACKED_BOX_BYTES, SLAB, Loop, Method
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.primitives.plan import Addresses
from onedpy.primitives.program import remember

RANK = 3
MAP_BYTES = 128
MAX_ADDRESSES = 1024
STRIDE_UNIT = 16
STRIDE_LIMIT = 2**40
COORDINATE_LIMIT = 2**31
PACKED_WORD_BYTES = 8
"""A box is at most 256 elements wide, so packed weights are moved as the widest there are."""


def is_addressable(desc: MemoryDesc) -> bool:
    """Whether TMA can read the tensor with its last dim innermost."""
    strides = [linear_stride(desc, d) for d in range(desc.rank)]
    if None in strides:
        return False
    *outer, inner = strides
    if (desc.dims[-1] > 1 and inner != 1) or (desc.dims[-2] > 1 and outer[-1] == 0):
        return False
    sizes = [desc.dtype.nbytes(stride or 0) for stride in outer]
    is_aligned = all(size % STRIDE_UNIT == 0 and size < STRIDE_LIMIT for size in sizes)
    return is_aligned and Matrices.of_src(desc).planes < COORDINATE_LIMIT


@dataclass(frozen=True)
class Matrices:
    """Sizes are in bytes. Planes are the largest step that reaches every matrix of the batch."""

    width: int
    rows: int
    row_stride: int
    plane_stride: int
    planes: int
    planes_apart: tuple[int, ...]
    """Along each batch dim; 0 where it is broadcast."""
    is_packed: bool = False

    @classmethod
    def of_src(cls, desc: MemoryDesc) -> Matrices:
        row_stride = desc.dtype.nbytes(linear_stride(desc, -2) or 0)
        return cls._of(desc, desc.dtype.nbytes(desc.dims[-1]), desc.dims[-2], row_stride)

    @classmethod
    def of_weights(cls, desc: MemoryDesc, method: Method) -> Matrices:
        if method.loop is not Loop.PACKED:
            return cls.of_src(desc.mT)
        desc = method.weights_layout(desc.dims)
        slab = desc.dtype.nbytes(desc.axes[-1].stride)
        return cls._of(desc, slab, ceil_div(desc.dims[-1], SLAB), slab, is_packed=True)

    @classmethod
    def _of(
        cls, desc: MemoryDesc, width: int, rows: int, row_stride: int, *, is_packed: bool = False
    ) -> Matrices:
        strides = [desc.dtype.nbytes(linear_stride(desc, d) or 0) for d in range(desc.rank - 2)]
        row_stride = row_stride or round_up(width, STRIDE_UNIT)
        plane = math.gcd(*strides) or row_stride
        apart = tuple(stride // plane for stride in strides)
        planes = 1 + sum(step * (n - 1) for step, n in zip(apart, desc.dims, strict=False))
        return cls(width, rows, row_stride, plane, planes, apart, is_packed)


class TensorMaps:
    """One operand's tensor map, at whatever address it turns up. Recent ones are kept.

    A box is one swizzled atom wide, or one box of packed weights.
    """

    def __init__(self, device: CudaDevice, name: str, matrices: Matrices, box_rows: int) -> None:
        self._device, self._name = device, name
        self._encoded: dict[int, bytes] = {}
        element, box_width, swizzle = 1, ATOM_BYTES, "128B"
        if matrices.is_packed:
            element, box_width, swizzle = PACKED_WORD_BYTES, PACKED_BOX_BYTES, "NONE"
        dims = matrices.width // element, matrices.rows, matrices.planes
        self._dtype = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element}")
        self._geometry = (
            [cu.cuuint64_t(n) for n in dims],
            [cu.cuuint64_t(n) for n in (matrices.row_stride, matrices.plane_stride)],
            [cu.cuuint32_t(n) for n in (box_width // element, box_rows, 1)],
            [cu.cuuint32_t(1)] * RANK,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def at(self, addresses: Addresses) -> bytes:
        address = addresses[self._name]
        if found := self._encoded.get(address):
            return found
        with self._device.current():
            encoded = check(cu.cuTensorMapEncodeTiled(self._dtype, RANK, address, *self._geometry))
        image = ctypes.string_at(encoded.getPtr(), MAP_BYTES)
        return remember(self._encoded, address, image, MAX_ADDRESSES)
