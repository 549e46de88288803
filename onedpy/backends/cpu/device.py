"""The CPU as a device. Work runs at once, on the calling thread."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from importlib import metadata
from typing import Any

import numpy as np

from onedpy.errors import BackendError, InvalidArgument
from onedpy.jit import amx, isa
from onedpy.memory import dlpack, scratchpad
from onedpy.memory.buffer import Buffer
from onedpy.memory.dtypes import Array
from onedpy.memory.layout import round_up
from onedpy.runtime.device import Device, Marker, Queue, Work
from onedpy.runtime.launch import Address, Block, Launch, NativeFunction

_MEMMOVE = NativeFunction(ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0)


class CompletedMarker(Marker):
    def wait(self) -> None:
        """Return at once: the CPU's work has ended by the time that a marker is recorded."""

    def is_reached(self) -> bool:
        return True


class CallingThread(Queue):
    """The CPU's queue. It needs no lock, since each execution has scratch of its own."""

    def __init__(self, device: Device, native: Any) -> None:
        super().__init__(device, native)
        self.lock = nullcontext()

    def run(self, work: Iterable[Work]) -> None:
        for function in work:
            function(self.native)

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def mark(self) -> Marker:
        return CompletedMarker()

    def wait_for(self, marker: Marker) -> None:
        marker.wait()

    def hold(self, owner: object, size: int) -> None:
        """Keep nothing alive, since the work has already ended."""


class CpuDevice(Device):
    kind = "cpu"
    dlpack_device = dlpack.HOST
    alignment = 1
    scratch_alignment = 1
    is_synchronous = True

    def __init__(self, index: int) -> None:
        if index:
            raise BackendError(f"there is no cpu engine {index}: all cores are engine 0")
        super().__init__(index)
        self.name = f"{platform.machine()} CPU"

    @property
    def kernel_family(self) -> str:
        """Every processor has the same list, and its instruction sets decide what declines."""
        return "amx" if amx.is_present() and amx.is_permitted() else isa.available()[0].name

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        try:
            block = (np.zeros if zeroed else np.empty)(size + scratchpad.ALIGNMENT, np.uint8)
        except MemoryError as error:
            raise BackendError(f"out of memory: cannot allocate {size} bytes") from error
        return Buffer(round_up(block.ctypes.data, scratchpad.ALIGNMENT), size, block)

    def upload(self, address: int, data: Array) -> None:
        ctypes.memmove(address, data.ctypes.data, data.size)

    def download(self, address: int, data: Array) -> None:
        ctypes.memmove(data.ctypes.data, address, data.size)

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def queue(self, native: Any = None) -> Queue:
        if native is not None and not (isinstance(native, int) and native == 0):
            raise InvalidArgument(f"a cpu stream is the calling thread, and cannot be {native!r}")
        return CallingThread(self, 0)

    def copy(self, dst: Address, src: Address, size: int) -> Sequence[Launch]:
        return [_MEMMOVE(dst, src, size)]

    def store(self, dst: Address, slot: Address) -> Sequence[Launch]:
        return self.copy(dst, Block([slot]).at(), 8)

    def versions(self) -> dict[str, str]:
        return {name: metadata.version(name) for name in ("numpy", "ml_dtypes", "llvmlite")}
