"""What rocBLAS, MIOpen and hipBLASLt have in common: a handle for each stream, and a spare."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rocm.bindings import hip

from onedpy.backends.amd.device import HipDevice
from onedpy.backends.amd.queue import HipStream
from onedpy.backends.amd.runtime import check

HANDLE_BYTES = 32 << 20
"""More than hipblasLtCreate allocates."""


@dataclass(eq=False)
class Handle:
    """Destroys the library's handle when it is dropped."""

    native: Any


class Vendor(ABC):
    """A maths library on one device. The constructor raises Unusable if it is not to be had.

    Handles are neither safe between threads nor, where kernels meet in their memory, between
    streams. So each stream gets its own, on first use.
    """

    version: str

    def __init__(self, device: HipDevice) -> None:
        self.device = device
        self._spare = self._open(0)
        self._lock = threading.Lock()

    @abstractmethod
    def create(self) -> Any:
        """A new native handle, for the current device."""

    @abstractmethod
    def destroy(self, handle: Any) -> None: ...

    @abstractmethod
    def attach(self, handle: Any, stream: int) -> None:
        """Make the handle enqueue its work on a stream."""

    @contextmanager
    def spare(self) -> Iterator[Any]:
        """The handle that belongs to no stream, for questions to the library."""
        with self._lock, self.device.current():
            yield self._spare.native

    def enqueue(self, stream: HipStream, call: Callable[[Any], object]) -> None:
        """Make a call with the stream's handle. The stream's queue must be locked."""
        if self not in stream.handles and stream.capture() is None:
            stream.handles[self] = self._open(int(stream))
        if own := stream.handles.get(self):
            call(own.native)
            return
        with self.spare() as handle:  # no handle can be made during a capture
            self.attach(handle, int(stream))
            try:
                call(handle)
            finally:
                self.attach(handle, 0)

    def _open(self, stream: int) -> Handle:
        with self.device.current():
            # hipblasLtCreate, which the others may call too, ends the process if its hipMalloc or
            # its hipMemset fails. Fail before it does, and with an exception.
            trial = self.device.allocate(HANDLE_BYTES, zeroed=False)
            check(hip.hipMemset(trial.address, 0, 1))
            del trial
            handle = Handle(self.create())
            self.device.release_with(handle, self.destroy, handle.native)
            check(hip.hipStreamSynchronize(0))  # that hipMemset is on the default stream
            self.attach(handle.native, stream)
        return handle
