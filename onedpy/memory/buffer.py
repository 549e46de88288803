"""Raw bytes on a device, and what memory needs of that device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from onedpy.memory import dlpack
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import Array


class Buffer(NamedTuple):
    """Bytes that stay valid while `owner` lives."""

    address: int
    size: int
    owner: object
    writeable: bool = True


class AddressSpace(ABC):
    """The memory of one device. Every method blocks until its own work is done."""

    dlpack_device: tuple[int, int]

    @abstractmethod
    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        """At least one byte, aligned to 256. Raises BackendError when memory runs out."""

    @abstractmethod
    def upload(self, address: int, data: Array) -> None:
        """Copy contiguous host bytes, at least one, to `address`."""

    @abstractmethod
    def download(self, address: int, data: Array) -> None:
        """Fill contiguous host bytes, at least one, from `address`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work of all the device's streams."""

    def view(self, array: Any) -> dlpack.View:
        """Where a user's array lies, which may be on another device."""
        return dlpack.view(array)

    def usm_interface(self, desc: MemoryDesc, buffer: Buffer) -> dict[str, Any]:
        """A tensor's `__sycl_usm_array_interface__`, once the work submitted so far has ended."""
        raise AttributeError("only memory on a sycl engine has __sycl_usm_array_interface__")
