"""NVIDIA's cuBLASLt bindings, with descriptors that release themselves."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from onedpy.backends.blas.gemm import Matrix
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.errors import BackendError
from onedpy.memory.dtypes import Array, DataType
from onedpy.primitives.plan import Decline
from onedpy.runtime.device import Launch

CUDA_TYPES = {
    DataType.f32: 0,
    DataType.f64: 1,
    DataType.f16: 2,
    DataType.s8: 3,
    DataType.s32: 10,
    DataType.bf16: 14,
    DataType.f8_e4m3: 28,
    DataType.f8_e5m2: 29,
    DataType.f4_e2m1: 33,
}
"""cudaDataType_t."""
INVALID_VALUE, NOT_SUPPORTED = 7, 15
"""The statuses with which the heuristic refuses a problem."""
MAX_ALGORITHMS = 8

# Each kind of descriptor has functions that start with its name, and an enum of attributes.
_ATTRIBUTES = {
    "matmul_desc": "MatmulDescAttribute",
    "matmul_preference": "MatmulPreferenceAttribute",
    "matrix_layout": "MatrixLayoutAttribute",
    "matrix_transform_desc": "MatrixTransformDescAttribute",
}


class Descriptor:
    """A native descriptor. It never changes once made, so threads can share it."""

    def __init__(self, lt: Any, kind: str, *arguments: int, **attributes: int) -> None:
        self.handle: int = getattr(lt, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(lt, f"{kind}_destroy"), self.handle).atexit = False
        for name, value in attributes.items():
            which = getattr(lt, _ATTRIBUTES[kind])[name]
            data = np.array(value, getattr(lt, f"get_{kind}_attribute_dtype")(which))
            getattr(lt, f"{kind}_set_attribute")(self.handle, which, data.ctypes.data, data.nbytes)


class Library:
    """cuBLASLt on one device. Its one handle serves every thread and stream."""

    def __init__(self, device: CudaDevice) -> None:
        try:
            from nvmath.bindings import cublasLt  # slow to import, so not before it is needed
        except ImportError as error:
            raise Decline(f'it needs nvmath-python ({error}): pip install ".[cuda]"') from error
        self.lt: Any = cublasLt
        self.device = device
        with self._reporting(), device.current():
            self.handle: int = self.lt.create()

    def describe(self, kind: str, *arguments: int, **attributes: int) -> Descriptor:
        with self._reporting():
            return Descriptor(self.lt, kind, *arguments, **attributes)

    def layout(self, matrix: Matrix, batch: int) -> Descriptor:
        return self.describe(
            "matrix_layout",
            CUDA_TYPES[matrix.dtype],
            matrix.rows,
            matrix.cols,
            matrix.ld,
            ORDER=self.lt.Order[matrix.order.upper()],
            BATCH_COUNT=batch,
            STRIDED_BATCH_OFFSET=matrix.batch_stride,
        )

    def heuristic(self, *descriptors: Descriptor, preferences: Mapping[str, int]) -> Array:
        """The algorithms for an operation and the layouts of A, B, C and D, best guess first."""
        preference = self.describe("matmul_preference", **preferences)
        results = np.zeros(MAX_ALGORITHMS, self.lt.matmul_heuristic_result_dtype)
        count = ctypes.c_int(0)
        handles = [descriptor.handle for descriptor in (*descriptors, preference)]
        with self._reporting(), self.device.current():
            try:
                self.lt.matmul_algo_get_heuristic(
                    self.handle,
                    *handles,
                    len(results),
                    results.ctypes.data,
                    ctypes.addressof(count),
                )
            except self.lt.cuBLASLtError as error:
                if error.status not in (INVALID_VALUE, NOT_SUPPORTED):
                    raise
        found = results[: count.value]
        return np.asarray(found[found["state"] == 0])

    def launcher(self, function: Callable[..., None], *arguments: int, keep: object) -> Launch:
        """A call that lacks only its stream. `keep` owns the memory that the arguments point to."""
        call, failure = functools.partial(function, self.handle, *arguments), self.lt.cuBLASLtError

        def launch(stream: Any, _keep: object = keep) -> None:
            try:
                call(int(stream))
            except failure as error:
                raise BackendError(f"cuBLASLt: {error}") from error

        return launch

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """The bindings raise RuntimeError when the library or a function of it is missing."""
        try:
            yield
        except (self.lt.cuBLASLtError, RuntimeError) as error:
            raise BackendError(f"cuBLASLt: {error}") from error


open_library = functools.cache(Library)
