"""Raw bytes on a device, and the interface through which Memory reaches that device."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from onedpy.errors import BackendError, InvalidArgument
from onedpy.memory import arrays
from onedpy.memory.arrays import Located, TensorStorage, View
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import Array


class Buffer(NamedTuple):
    """Bytes that stay valid while `owner` lives."""

    address: int
    size: int
    owner: object
    writeable: bool = True

    def relocated(self) -> Buffer:
        """The same bytes where they are now, since PyTorch may move a tensor's storage."""
        old = self.owner
        if not (isinstance(old, TensorStorage) and old.has_moved()):
            return self
        new = TensorStorage(old.storage, old.storage.data_ptr(), old.storage.nbytes())
        start = self.address - old.address
        if self.size and start + self.size > new.size:
            raise InvalidArgument("the storage of the tensor that the Memory wraps has been freed")
        return self._replace(address=new.address + start, owner=new)


class AddressSpace(ABC):
    """The memory of one device. Every method blocks until its own work is done."""

    dlpack_device: tuple[int, int]
    is_inherited = False
    """Whether this process was forked from the one that opened the device."""

    def __init__(self) -> None:
        self.recording_threads: list[int] = []
        """The threads that are within `Stream.capture` on this device."""

    @abstractmethod
    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        """Allocate at least one byte, aligned to 256. Raises BackendError when memory runs out."""

    @abstractmethod
    def upload(self, address: int, data: Array) -> None:
        """Copy contiguous host bytes, at least one, to `address`."""

    @abstractmethod
    def download(self, address: int, data: Array) -> None:
        """Fill contiguous host bytes, at least one, from `address`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work of all the device's streams."""

    def require_own_process(self) -> None:
        if self.is_inherited:
            raise BackendError(
                "a GPU or SYCL engine does not survive a fork: open it only in the child, or start "
                "the child by multiprocessing's spawn or forkserver"
            )

    def require_may_block(self, advice: str = "nothing can wait there") -> None:
        """Raise unless the calling thread may wait for the device's work."""
        self.require_own_process()
        if threading.get_ident() in self.recording_threads:
            raise InvalidArgument(f"nothing runs within stream.capture(), so {advice}")

    def require_shared_runtime(self) -> None:  # noqa: B027
        """Raise if other libraries' arrays on this device belong to another copy of its runtime."""

    def view(self, array: Any, stream: int | None = None) -> View:
        """The View of a user's array, which may be on another device."""
        return arrays.view(array, stream=stream)

    def locate(self, array: Any, stream: SupportsIndex) -> Located:
        """An argument's signature, address and owner: the fast path of `view`, for executions."""
        if type(array) is np.ndarray:
            return arrays.locate_numpy(array)
        if arrays.is_tensor(array):
            return arrays.locate_tensor(array)
        view = self.view(array, stream.__index__())
        return view.signature, view.address, view.owner

    def usm_interface(self, desc: MemoryDesc, buffer: Buffer) -> dict[str, Any]:
        """A tensor's `__sycl_usm_array_interface__`, once the work submitted so far has ended."""
        raise AttributeError("only memory on a sycl engine has __sycl_usm_array_interface__")
