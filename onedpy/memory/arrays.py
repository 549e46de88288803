"""Other libraries' arrays: where one lies, and how its elements are laid out.

NumPy, PyTorch and CuPy are asked directly, which takes a tenth of the time that DLPack does, and
never makes one stream wait for another.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onedpy.errors import InvalidArgument
from onedpy.memory import dlpack
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import Array, DataType
from onedpy.memory.host import array_at
from onedpy.memory.layout import Axis, Factor

Signature: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], Any]
"""What an execution checks of an argument: its dims, strides, padded dims if any, and a Kind.

Signatures and their kinds are plain tuples, since every execution makes and hashes them.
"""
Located: TypeAlias = tuple[Signature, int, object]
"""A signature, an address, and what keeps that address valid."""

_DATA_OFFSET = object.__basicsize__
"""In NumPy's C interface, an array's address follows its object header."""


class Kind(NamedTuple):
    """Names for the fields of a signature's last item, which holds everything but the sizes."""

    dtype: object
    device: tuple[int, int]
    """DLPack's device type and index."""
    writeable: bool
    stride_unit: int
    """What the strides must be divided by, to count elements."""
    blocks: tuple[tuple[Factor, ...], ...] | None = None
    """A Memory's inner blocks. It is None for an array."""
    offset: int = 0


def describe(signature: Signature) -> MemoryDesc:
    """The descriptor of an argument with this signature."""
    dims, strides, padded, fields = signature
    kind = Kind(*fields)
    if kind.blocks is not None:
        axes = list(map(Axis, strides, kind.blocks))
        dtype = DataType.of(kind.dtype)
        return MemoryDesc.from_axes(dims, dtype, axes, offset=kind.offset, padded_dims=padded)
    if not has_plain_strides(dims, strides, kind.stride_unit):
        raise InvalidArgument(
            f"the array's strides of {strides} bytes must be non-negative multiples of "
            f"{kind.stride_unit}: copy it first"
        )
    elements = [abs(stride) // kind.stride_unit for stride in strides]
    return MemoryDesc(dims or (1,), kind.dtype, strides=elements or (1,))


def has_plain_strides(dims: tuple[int, ...], strides: tuple[int, ...], unit: int) -> bool:
    """Whether a descriptor can express these strides: non-negative, and in whole elements."""
    pairs = zip(dims, strides, strict=True)
    return all((s >= 0 and s % unit == 0) or n == 1 for n, s in pairs) or 0 in dims


class TensorStorage(NamedTuple):
    """A PyTorch storage and its bytes when last seen, which `share_memory_` or `resize_` frees."""

    storage: Any
    address: int
    size: int

    def has_moved(self) -> bool:
        storage, address, size = self
        return storage.data_ptr() != address or storage.nbytes() < size  # type: ignore[no-any-return]


class TensorStorages:
    """Many storages, which are checked together in half the time."""

    def __init__(self, storages: Iterable[TensorStorage]) -> None:
        self.members = list({(id(s.storage), s.address, s.size): s for s in storages}.values())
        self._readers = [read for s, _, _ in self.members for read in (s.data_ptr, s.nbytes)]
        self._expected = [value for _, *place in self.members for value in place]

    def have_moved(self) -> bool:
        if list(map(operator.call, self._readers)) == self._expected:
            return False
        return any(member.has_moved() for member in self.members)


class View(NamedTuple):
    """The address and layout of another library's array. It is valid while `owner` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides, in bytes."""
    itemsize: int
    dtype: object
    device: tuple[int, int]
    """DLPack's device type and index."""
    writeable: bool
    owner: object
    is_copy: bool = False
    """Whether the array's library would share only a copy of it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def signature(self) -> Signature:
        kind = self.dtype, self.device, self.writeable, self.itemsize
        return self.shape, self.strides, (), kind

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements fill `nbytes` from the address on, in any order of dims."""
        filled = self.itemsize
        for stride, extent in sorted(zip(self.strides, self.shape, strict=True)):
            if extent > 1 and stride != filled:
                return self.nbytes == 0
            filled *= extent
        return True

    @property
    def has_plain_strides(self) -> bool:
        return has_plain_strides(self.shape, self.strides, self.itemsize)

    def desc(self) -> MemoryDesc:
        return describe(self.signature)

    def numpy(self) -> Array:
        """The values, without a copy. The array must be on the host."""
        dtype = DataType.of(self.dtype).numpy
        return array_at(
            self.address, self.shape, self.strides, itemsize=self.itemsize, owner=self.owner
        ).view(dtype)


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None


# torch.compile fails on `sys.modules` if anything is imported while it reads that. This is the mark
# of `torch.compiler.assume_constant_result`, so it calls the function instead of tracing it.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def loaded_torch() -> Any:
    """PyTorch, or None if nothing has imported it. Code that torch.compile traces asks so."""
    if not _has_torch():
        return None
    import torch

    return torch


def is_tensor(value: object) -> bool:
    """Whether a value is a PyTorch tensor. It never imports PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_jax(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def require_unmasked(values: object) -> None:
    if isinstance(values, list | tuple):
        for part in values:
            require_unmasked(part)
    is_subclass = isinstance(values, np.ndarray) and type(values) is not np.ndarray
    if is_subclass and np.ma.is_masked(values):
        raise InvalidArgument("the array has masked elements: give them values with .filled()")


def locate_numpy(array: Array) -> Located:
    if type(array) is not np.ndarray:
        require_unmasked(array)
    kind = array.dtype, dlpack.HOST, array.flags.writeable, array.itemsize
    return (array.shape, array.strides, (), kind), numpy_address(array), array


def numpy_address(array: Array) -> int:
    return ctypes.c_size_t.from_address(id(array) + _DATA_OFFSET).value


def locate_cupy(array: Any) -> Located:
    is_hip = sys.modules["cupy"].cuda.runtime.is_hip
    device = dlpack.ROCM if is_hip else dlpack.CUDA, array.device.id
    kind = array.dtype, device, True, array.itemsize
    return (array.shape, array.strides, (), kind), array.data.ptr, array


def locate_tensor(tensor: Any) -> Located:
    """Locate a tensor. Raises if it needs autograd, is traced or negated, or has no storage."""
    torch = sys.modules["torch"]
    if tensor.requires_grad or torch.autograd.forward_ad._current_level >= 0:
        require_no_derivative(tensor)
    if is_traced(torch):
        raise InvalidArgument("a tracer would miss this work: use a one-call function or a layer")
    if tensor.is_neg():
        raise InvalidArgument("the tensor is a lazily negated view: call resolve_neg() first")
    device = tensor_device(tensor.device)
    storage = storage_of(tensor)
    signature = tensor.shape, tensor.stride(), (), (tensor.dtype, device, True, 1)
    return signature, tensor.data_ptr(), storage


def storage_of(tensor: Any) -> TensorStorage:
    """The storage of a dense tensor. Raises unless it holds all of the tensor's elements."""
    try:
        storage = tensor.untyped_storage()
        address, size, span = storage.data_ptr(), storage.nbytes(), span_of(tensor)
    except RuntimeError:
        raise InvalidArgument(
            f"expected a dense tensor with storage, got a {type(tensor).__name__} in "
            f"{tensor.layout}"
        ) from None
    if span and not (address and (tensor.storage_offset() + span) * tensor.itemsize <= size):
        raise InvalidArgument(
            f"the {type(tensor).__name__} has no storage for its elements, as happens to one that "
            f"is sharded, offloaded or freed"
        )
    return TensorStorage(storage, address, size)


def span_of(tensor: Any) -> int:
    """The number of elements from a tensor's first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()  # type: ignore[no-any-return]
    return 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def require_no_derivative(tensor: Any) -> None:
    torch = loaded_torch()
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidArgument(
            "onedpy computes no gradients: detach the tensor, or use torch.no_grad()"
        )
    forward = torch.autograd.forward_ad
    if forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None:
        raise InvalidArgument("onedpy computes no derivatives: detach the tensor from its tangent")


def note_write(array: object) -> None:
    """Tell autograd, which may have saved a tensor, that a primitive writes to it."""
    if is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def is_traced(torch: Any) -> bool:
    """Whether PyTorch is recording its operators, as make_fx, export and jit.trace do."""
    core = torch._C
    if core._len_torch_dispatch_stack() or core._len_torch_function_stack():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() or core._get_dispatch_mode(core._TorchDispatchModeKey.FAKE):
            return True
    return core._is_tracing()  # type: ignore[no-any-return]


@cache
def tensor_device(device: Any) -> tuple[int, int]:
    """DLPack's name for a device of PyTorch's."""
    if device.type == "cuda":
        return dlpack.ROCM if sys.modules["torch"].version.hip else dlpack.CUDA, device.index
    if device.type == "xpu":
        return dlpack.ONEAPI, device.index
    if device.type != "cpu":
        raise InvalidArgument(f"a tensor is on {device}, expected the CPU or a GPU")
    return dlpack.HOST


def view(array: Any, *, on_host: bool = False, stream: int | None = None) -> View:
    """The View of an array or a buffer. With `on_host`, a device array is copied to the host.

    A DLPack producer is told the consumer's `stream`, which it then makes wait for its own.
    """
    if isinstance(array, bytes | bytearray | memoryview | np.generic):
        array = np.asarray(array if isinstance(array, np.generic) else memoryview(array))
    if is_tensor(array):
        (_, strides, _, (dtype, device, *_)), address, owner = locate_tensor(array)
        if on_host and device != dlpack.HOST:
            return view(array.cpu())
        size = array.itemsize
        layout = tuple(array.shape), tuple(stride * size for stride in strides), size
        return View(address, *layout, dtype, device, True, owner)
    if on_host and is_cupy(array):
        array = array.get()
    if isinstance(array, np.ndarray) or is_cupy(array):
        if array.dtype.hasobject:
            raise InvalidArgument("expected an array of numbers, got one of Python objects")
        locate = locate_numpy if isinstance(array, np.ndarray) else locate_cupy
        (shape, strides, _, (dtype, device, writeable, size)), address, _ = locate(array)
        return View(address, shape, strides, size, dtype, device, writeable, array)
    if not hasattr(array, "__dlpack__"):
        raise InvalidArgument(
            f"expected a Memory, a NumPy array or a DLPack array, got {type(array).__name__}"
        )
    shared = View(*dlpack.consume(array, on_host, stream))
    # JAX's arrays are immutable.
    return shared._replace(writeable=False) if is_jax(array) else shared


def host_numbers(values: Any) -> Array:
    """The real numbers of any array, list or number, on the host."""
    require_unmasked(values)
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        shared = view(values, on_host=True)
        with contextlib.suppress(InvalidArgument):  # NumPy itself reads the types that we lack.
            return shared.numpy()
    try:
        numbers = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"values must be an array of real numbers: {error}") from None
    if not np.can_cast(numbers.dtype, np.float64, "same_kind"):
        raise InvalidArgument(f"values must be real numbers, not {numbers.dtype}")
    return numbers
