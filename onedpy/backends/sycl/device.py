"""A SYCL device: its queues, its memory and its kernels."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from importlib import metadata, resources
from types import SimpleNamespace
from typing import Any

import dpctl
import dpctl.memory
import dpctl.program

from onedpy.backends.codegen.device import KernelDevice
from onedpy.backends.sycl.queue import OrderedQueue
from onedpy.errors import BackendError, InvalidArgument
from onedpy.memory.buffer import Buffer
from onedpy.memory.dtypes import Array
from onedpy.runtime.device import Launch, Queue

DLPACK_ONEAPI = 14
ALIGNMENT = 256
KEPT_QUEUES = 64
OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt -w"
FILL = "kernel void fill(global uint* place, long word) { *place = word; }"


class SyclDevice(KernelDevice):
    kind = "sycl"
    dialect = resources.files(__package__).joinpath("dialect.cl").read_text("utf-8")

    def __init__(self, index: int) -> None:
        super().__init__(index)
        files = metadata.files("intel-opencl-rt") or ()
        driver = next(str(file.locate()) for file in files if file.name == "libintelocl.so")
        os.environ.setdefault("OCL_ICD_FILENAMES", driver)
        devices = dpctl.get_devices()
        if not 0 <= index < len(devices):
            raise BackendError(f"there is no sycl engine {index}: dpctl sees {len(devices)}")
        self.native = devices[index]
        self.name = self.native.name
        self.dlpack_device = DLPACK_ONEAPI, index
        self._transfers = dpctl.SyclQueue(self.native)
        self.context = self._transfers.sycl_context
        self._nothing = dpctl.memory.MemoryUSMDevice(1, queue=self._transfers)
        self._queues: weakref.WeakValueDictionary[Any, Queue] = weakref.WeakValueDictionary()
        self._recently_borrowed: deque[Queue] = deque(maxlen=KEPT_QUEUES)
        self._listing = threading.Lock()

    def usm(self, address: int, size: int = 1) -> Any:
        interface = {
            "version": 1,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
            "syclobj": self._transfers,
        }
        return dpctl.memory.as_usm_memory(SimpleNamespace(__sycl_usm_array_interface__=interface))

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        try:
            block = dpctl.memory.MemoryUSMDevice(size, alignment=ALIGNMENT, queue=self._transfers)
        except dpctl.memory.USMAllocationError as error:
            raise BackendError(f"cannot allocate {size} bytes on {self.name}") from error
        if zeroed:
            block.memset()
        return Buffer(block.__sycl_usm_array_interface__["data"][0], size, block)

    def upload(self, address: int, data: Array) -> None:
        self.usm(address, data.size).copy_from_host(data)

    def download(self, address: int, data: Array) -> None:
        self.usm(address, data.size).copy_to_host(data)

    def synchronize(self) -> None:
        with self._listing:
            queues = list(self._queues.values())
        for queue in queues:
            queue.synchronize()

    def queue(self, native: Any = None) -> Queue:
        is_borrowed = native is not None
        if not is_borrowed:
            native = dpctl.SyclQueue(self.context, self.native, property="in_order")
        elif not isinstance(native, dpctl.SyclQueue):
            raise InvalidArgument(f"native must be a dpctl.SyclQueue, not {native!r}")
        with self._listing:
            queue = self._queues.get(native)
            if queue is None:
                queue = self._queues[native] = OrderedQueue(self, native)
                if is_borrowed:
                    self._recently_borrowed.append(queue)
        return queue

    def copy(self, native: Any, dst: int, src: int, size: int) -> None:
        native.memcpy_async(self.usm(dst, size), self.usm(src, size), size)

    def fill(self, native: Any, address: int, word: int) -> None:
        self.launcher(self.function(FILL, "fill"), 1, 1, [address], [word])(native)

    def build(self, source: str, name: str) -> Any:
        try:
            program = dpctl.program.create_program_from_source(self._transfers, source, OPTIONS)
        except dpctl.program.SyclProgramCompilationError as error:
            raise BackendError(f"{self.name} could not build the kernel {name}") from error
        return program.get_sycl_kernel(name)

    def launcher(
        self,
        function: Any,
        blocks: int,
        threads: int,
        pointers: Sequence[int],
        sizes: Sequence[int],
    ) -> Launch:
        arguments = [*map(self._pointer, pointers), *map(ctypes.c_longlong, sizes)]
        grid, block = [blocks * threads], [threads]
        return lambda native: native.submit_async(function, arguments, grid, block)

    def _pointer(self, address: int) -> Any:
        try:
            return self.usm(address)
        except ValueError:  # only an empty tensor lies outside every allocation
            return self._nothing

    def versions(self) -> dict[str, str]:
        return {"dpctl": dpctl.__version__, "driver": self.native.driver_version}
