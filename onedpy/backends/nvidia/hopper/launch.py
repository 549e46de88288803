"""The step that compiles and launches one kernel."""

from __future__ import annotations

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cuda.bindings import driver as cu

from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.driver import check
from onedpy.backends.nvidia.hopper.arguments import Header
from onedpy.backends.nvidia.hopper.source import ARCH, Source
from onedpy.backends.nvidia.hopper.tensor_map import MAP_BYTES, TensorMaps
from onedpy.backends.nvidia.hopper.tiling import Shape, Tiling
from onedpy.memory.layout import ceil_div
from onedpy.primitives.plan import Addresses, Step
from onedpy.primitives.program import remember
from onedpy.runtime.device import Launch

MAX_STREAMS = 64


_functions: dict[tuple[CudaDevice, str], Any] = {}
"""By device and source. They are never unloaded: a graph may hold them."""


@dataclass(frozen=True)
class Multiply(Step):
    device: CudaDevice
    source: Source
    shape: Shape
    tiling: Tiling
    others: tuple[Tiling, ...] = ()
    """The tilings for other values of a runtime M, compiled now so that no call waits for one."""
    _configs: dict[int, Any] = field(default_factory=dict, compare=False)
    """By stream, which each one names."""

    def prepare(self) -> None:
        tilings = dict.fromkeys((self.tiling, *self.others))
        missing = [t for t in tilings if (self.device, self.source.text(t)) not in _functions]
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._load, missing))

    def _load(self, tiling: Tiling) -> None:
        text = self.source.text(tiling)
        function = self.device.load(nvrtc.cubin(text, ARCH, self.source.options), "matmul")
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.device.current():
            check(cu.cuFuncSetAttribute(function, limit, tiling.shared_bytes))
        _functions[self.device, text] = function

    @cached_property
    def function(self) -> Any:
        return _functions[self.device, self.source.text(self.tiling)]

    def bind(self, addresses: Addresses) -> Launch:
        weights, src = self._maps
        arguments = self.source.arguments.pack(addresses, self._header)
        parameters = _Parameters(weights.at(addresses) + src.at(addresses) + arguments)
        function, configs = self.function, self._configs

        def launch(stream: Any) -> None:
            config = configs.get(int(stream))
            if config is None:
                config = remember(configs, int(stream), self._config(stream), MAX_STREAMS)
            check(cu.cuLaunchKernelEx(config, function, parameters.address, 0))

        return launch

    @property
    def _box_rows(self) -> int:
        """A box need not be taller than src: the rows left as they were only reach unused sums."""
        rows, share = self.tiling.rows, self.tiling.share
        return rows // share if share > 1 else min(rows, self.shape.m)

    @cached_property
    def _maps(self) -> tuple[TensorMaps, TensorMaps]:
        source, problem = self.source, self.source.problem
        columns = self.tiling.warpgroups if source.weights.is_packed else self.tiling.columns
        return (
            TensorMaps(self.device, problem.weights.data.name, source.weights, columns),
            TensorMaps(self.device, problem.src.data.name, source.src, self._box_rows),
        )

    @cached_property
    def _header(self) -> Header:
        m, n, k, batches, _ = self.shape
        return Header(m, n, k, ceil_div(k, self.tiling.stage_k), batches, self._box_rows)

    def _config(self, stream: Any) -> Any:
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.gridDimX = self.tiling.blocks(self.shape, self.device.multiprocessors)
        config.blockDimX = self.tiling.threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = self.tiling.shared_bytes
        config.hStream = stream
        config.attrs, config.numAttrs = [overlap], 1
        return config


class _Parameters:
    """The kernel's two tensor maps and its `Args`, and the array of pointers to the three."""

    def __init__(self, packed: bytes) -> None:
        self._values = ctypes.create_string_buffer(packed)
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * 3)(start, start + MAP_BYTES, start + 2 * MAP_BYTES)
        self.address = ctypes.addressof(self._pointers)
