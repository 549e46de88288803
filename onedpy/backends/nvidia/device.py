"""An NVIDIA card: its primary context, its memory and its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata, resources
from typing import Any

from cuda.bindings import driver as cu

from onedpy.backends.gpu.device import KernelSource
from onedpy.backends.gpu.driver import DriverDevice
from onedpy.backends.nvidia import driver, nvrtc
from onedpy.backends.nvidia.capabilities import HOPPER
from onedpy.backends.nvidia.driver import check, relaxed_capture_mode
from onedpy.backends.nvidia.graph import CudaGraph
from onedpy.backends.nvidia.launch import Grid, kernel_launch
from onedpy.backends.nvidia.queue import CudaQueue
from onedpy.errors import BackendError, InvalidArgument
from onedpy.memory import dlpack
from onedpy.memory.dtypes import Array
from onedpy.runtime.device import Graph, Queue
from onedpy.runtime.launch import STREAM, Address, Block, Launch, NativeLaunch, Word
from onedpy.runtime.native import PER_THREAD, stream_handle, stream_identity

OLDEST_DRIVER = 13000
OLDEST_CAPABILITY = (7, 5)
PORTABLE_CLUSTER, HOPPER_CLUSTER = 8, 16


class CudaDevice(DriverDevice):
    kind = "cuda"
    dialect = nvrtc.DIALECT
    arrivals = resources.files(__package__).joinpath("arrivals.cuh").read_text("utf-8")

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.driver_version = _start_driver()
        count = check(cu.cuDeviceGetCount())
        if index >= count:
            raise BackendError(f"there is no cuda engine {index}: the driver sees {count} devices")
        self.handle = check(cu.cuDeviceGet(index))
        self.name = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        self.dlpack_device = dlpack.CUDA, index
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        if self.capability < OLDEST_CAPABILITY:
            raise BackendError(f"{self.name} is older than CUDA 13's oldest, {OLDEST_CAPABILITY}")
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes_per_sm = self.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
        # Memory moves data on both edges of its clock.
        bits = 2 * self.attribute("MEMORY_CLOCK_RATE") * self.attribute("GLOBAL_MEMORY_BUS_WIDTH")
        self.dram_bytes_per_cycle = max(bits // 8 // max(self.attribute("CLOCK_RATE"), 1), 1)
        self.is_mps_client = bool(self.attribute("MPS_ENABLED"))
        self.arch = nvrtc.architecture(self.capability)
        self.nvrtc_version = nvrtc.version()
        self.library_versions: dict[str, Callable[[], str]] = {}
        """For each library that is loaded on demand, the function that gives its version."""
        # The primary context is the one that PyTorch and CuPy use.
        self.context = check(cu.cuDevicePrimaryCtxRetain(self.handle))
        self.transfers = CudaQueue(self, self.context)

    @property
    def max_cluster(self) -> int:
        return HOPPER_CLUSTER if self.capability == HOPPER else 1

    @property
    def overlaps_grids(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= HOPPER

    def attribute(self, name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(which, self.handle)))

    @contextmanager
    def current(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self.context))
        try:
            with relaxed_capture_mode():
                yield
        finally:
            cu.cuCtxPopCurrent()

    def malloc(self, size: int) -> int:
        return int(check(cu.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        cu.cuMemFree(address)

    def zero(self, native: Any, address: int, size: int) -> None:
        check(cu.cuMemsetD8Async(address, 0, size, native))

    def upload(self, address: int, data: Array) -> None:
        copy = address, data.ctypes.data, data.size
        self.transfer(lambda native: check(cu.cuMemcpyHtoDAsync(*copy, native)))

    def download(self, address: int, data: Array) -> None:
        copy = data.ctypes.data, address, data.size
        self.transfer(lambda native: check(cu.cuMemcpyDtoHAsync(*copy, native)))

    def synchronize(self) -> None:
        with self.current():
            check(cu.cuCtxSynchronize())

    def queue(self, native: Any = None) -> Queue:
        if native is None:
            return CudaQueue(self, self.context)
        handle = stream_handle(native)
        stream = cu.CUstream(handle)
        # Asking would spoil a capture.
        if handle > PER_THREAD and not check(cu.cuStreamIsCapturing(stream)):
            with self.current():
                if int(check(cu.cuStreamGetDevice(stream))) != int(self.handle):
                    raise InvalidArgument(f"native {native!r} is not on cuda device {self.index}")
        return self.borrowed(stream_identity(handle), lambda: CudaQueue(self, self.context, stream))

    def scope(self) -> tuple[Sequence[NativeLaunch], Sequence[NativeLaunch]]:
        push, pop = driver.native("cuCtxPushCurrent"), driver.native("cuCtxPopCurrent")
        return [push(int(self.context))], [pop(Block([0]).at())]

    def begin_capture(self, native: Any) -> None:
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cu.cuStreamBeginCapture(native, relaxed))

    def end_capture(self, native: Any) -> Graph:
        return CudaGraph(self, check(cu.cuStreamEndCapture(native)))

    def copy(self, dst: Address, src: Address, size: int) -> Sequence[Launch]:
        return [driver.native("cuMemcpyDtoDAsync")(dst, src, size, STREAM)]

    def compile(self, source: KernelSource) -> bytes:
        return nvrtc.cubin(source.text, self.arch, () if source.may_contract else nvrtc.NO_FMA)

    def load(self, binary: bytes, source: KernelSource) -> int:
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        large = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        with self.current():
            module = check(cu.cuModuleLoadData(binary))
            function = check(cu.cuModuleGetFunction(module, source.name.encode()))
            if source.shared_bytes:
                check(cu.cuFuncSetAttribute(function, limit, source.shared_bytes))
            if source.cluster > PORTABLE_CLUSTER:
                check(cu.cuFuncSetAttribute(function, large, 1))
        return int(function)

    def launch(
        self,
        function: int,
        blocks: int,
        threads: int,
        pointers: Sequence[Word],
        numbers: Sequence[Word],
    ) -> Launch:
        words = Block([*pointers, *numbers])
        grid = Grid(blocks, threads, is_programmatic=self.overlaps_grids)
        return kernel_launch(function, grid, [words.at(i) for i in range(len(words.words))])

    def versions(self) -> dict[str, str]:
        major, minor = divmod(self.driver_version // 10, 100)
        found = {"CUDA driver": f"{major}.{minor}", "NVRTC": self.nvrtc_version}
        found |= {name: describe() for name, describe in self.library_versions.items()}
        for name in ("cuda-bindings", "nvmath-python"):
            try:
                found[name] = metadata.version(name)
            except metadata.PackageNotFoundError:  # The engine works without cuBLASLt.
                found[name] = "not installed"
        return found


def _start_driver() -> int:
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise BackendError(f"no NVIDIA GPU is usable; install its driver ({reason})") from error
    version = int(check(cu.cuDriverGetVersion()))
    if version < OLDEST_DRIVER:
        raise BackendError(f"the NVIDIA driver is for CUDA {version // 1000}: install 580 or later")
    return version
