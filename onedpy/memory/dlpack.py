"""The DLPack protocol, in both directions."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.host import array_at

HOST = (1, 0)
"""DLPack's name for the CPU."""
CUDA, ROCM, ONEAPI = 2, 10, 14
"""DLPack's types of device."""
NO_SYNCHRONISATION = -1

_CUDA_MANAGED = 13
_PINNED_HOSTS = (3, 11)
_LEGACY_STREAM = 1
"""DLPack's name for CUDA's stream 0."""
_READ_ONLY, _IS_COPIED = 1, 2
_TYPE_CODES = {
    DataType.s64: 0,
    DataType.s32: 0,
    DataType.s8: 0,
    DataType.u8: 1,
    DataType.f64: 2,
    DataType.f32: 2,
    DataType.f16: 2,
    DataType.bf16: 4,
    DataType.f8_e4m3: 10,
    DataType.f8_e4m3fnuz: 11,
    DataType.f8_e5m2: 12,
    DataType.f8_e5m2fnuz: 13,
    DataType.e8m0: 14,
}
_TYPES = {(code, dtype.bits, 1): dtype for dtype, code in _TYPE_CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def consume(array: Any, on_host: bool, stream: int | None) -> tuple[Any, ...]:
    """The fields of an `arrays.View` of a producer's array."""
    try:
        capsule, is_copy = _request(array, on_host, stream)
    except (BufferError, RuntimeError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"the array cannot be shared through DLPack: {error}") from error
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    itemsize = max(tensor.bits * tensor.lanes // 8, 1)
    if tensor.strides:
        strides = tensor.strides[: tensor.ndim]
    else:
        strides = [math.prod(shape[d + 1 :]) for d in range(tensor.ndim)]
    kind = tensor.code, tensor.bits, tensor.lanes
    is_copy = is_copy or bool(flags & _IS_COPIED)
    return (
        tensor.data + tensor.byte_offset,
        shape,
        tuple(stride * itemsize for stride in strides),
        itemsize,
        _TYPES.get(kind) or repr(getattr(array, "dtype", kind)),
        _device(tensor.device_type, tensor.device_id),
        not (is_copy or flags & _READ_ONLY),
        capsule,  # The capsule is never marked as used, so its destructor releases the array.
        is_copy,
    )


def export(
    desc: MemoryDesc,
    address: int,
    device: tuple[int, int],
    writeable: bool,
    owner: object,
    max_version: tuple[int, int] | None,
) -> Any:
    """A capsule for a strided tensor.

    NumPy makes it, and we relabel its type and device. Its deleter is then C code, which is safe
    on any thread and while the interpreter exits.
    """
    if desc.strides is None or desc.dtype not in _TYPE_CODES:
        raise BufferError(f"DLPack needs plain strides and whole bytes, not {desc}")
    itemsize = desc.dtype.bits // 8
    stand_in = array_at(
        address + desc.offset * itemsize,
        desc.dims,
        [stride * itemsize for stride in desc.strides],
        itemsize=itemsize,
        writeable=writeable,
        owner=owner,
    )
    capsule = stand_in.__dlpack__(max_version=max_version) if max_version else stand_in.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.code = _TYPE_CODES[desc.dtype]
    tensor.device_type, tensor.device_id = device
    if desc.is_empty and device != HOST:
        tensor.data = 0
    return capsule


def device_of(array: Any) -> tuple[int, int]:
    return _device(*array.__dlpack_device__())


def _device(kind: int, index: int) -> tuple[int, int]:
    if kind in (HOST[0], *_PINNED_HOSTS):
        return HOST
    return CUDA if kind == _CUDA_MANAGED else int(kind), index


def _request(array: Any, on_host: bool, stream: int | None) -> tuple[Any, bool]:
    """A capsule, and whether the producer has said that it cannot give one without a copy."""
    device = device_of(array)
    if device != HOST and on_host:
        return array.__dlpack__(max_version=(1, 0), dl_device=HOST, copy=True), True
    # The protocol has stream=-1 for "do not wait", but JAX takes that for a stream's handle, so it
    # is never passed.
    options = {}
    if stream is not None and device[0] in (CUDA, ROCM):
        options["stream"] = stream or _LEGACY_STREAM * (device[0] == CUDA)
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False, **options), False
    except TypeError:  # A producer older than DLPack 1.0 does not take these keywords.
        return array.__dlpack__(**options), False
    except BufferError:
        return array.__dlpack__(max_version=(1, 0), **options), True


def _open(capsule: Any) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    managed = _VersionedTensor.from_address(address)
    return managed.tensor, managed.flags
