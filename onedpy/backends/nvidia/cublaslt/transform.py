"""Reorders between plain layouts and cuBLASLt's tiled orders, by cublasLtMatrixTransform."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onedpy.backends.blas.gemm import Matrix, batch_strides, column_major, tiled
from onedpy.backends.nvidia.cublaslt.call import scalar
from onedpy.backends.nvidia.cublaslt.library import CUDA_TYPES, Library, open_library
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.execution.implementation import (
    Addresses,
    Decline,
    Implementation,
    Step,
    dispatch,
    require,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Elementwise
from onedpy.runtime.launch import STREAM, Launch
from onedpy.symbolic import recomputed

ORDERS = ("col32", "col4_4r2_8c", "col32_2r_4r4")
CARRIERS = {8: (DataType.s8, DataType.f32), 32: (DataType.s32, DataType.s32)}
"""By width: an integer type to move elements as, and a scale type that keeps all its bits."""
MAX_BATCH = 65535
MAX_ELEMENTS = 2**31 - 1


class TransformReorder(Implementation[CudaDevice, Elementwise]):
    """The library only moves bits. All else is a nested reorder on the plain side."""

    name = "cublaslt"

    def __init__(self, device: CudaDevice, problem: Elementwise) -> None:
        super().__init__(device, problem)
        src, dst = problem.src.desc, problem.dst.desc
        require(src.rank in (2, 3), "it takes 2 or 3 dims")
        require((src.strides is None) != (dst.strides is None), "one side must be plain, one tiled")
        require(not problem.offsets, "it cannot skip rows")
        self.packs = dst.strides is None
        plain, blocked = (src, dst) if self.packs else (dst, src)
        require(blocked.dtype.bits in CARRIERS, "the tiled side must have 8 or 32 bits")
        self.has_runtime_strides = not plain.tag and RUNTIME in (plain.strides or ())

    def schedule(self, problem: Elementwise, scratch: Scratchpad) -> Sequence[Step]:
        src, dst = problem.src.data, problem.dst.data
        plain, blocked = (src, dst) if self.packs else (dst, src)
        require(blocked.desc.span <= MAX_ELEMENTS, "the tensor has 2**31 elements or more")
        require(blocked.desc.rank == 2 or blocked.dims[0] <= MAX_BATCH, "the batch is too large")
        direct = _matrices(plain, blocked) if problem.is_copy else None
        if direct and not self.has_runtime_strides:  # which could make scratch come and go
            return [self._transform(*direct)]
        staged = Operand.book(scratch, "plain", MemoryDesc(plain.dims, blocked.dtype))
        pair = _matrices(staged, blocked)
        assert pair
        if self.packs:
            rest = replace(problem, dst=replace(problem.dst, data=staged))
            return [*dispatch(self.device, rest, scratch.nested("plain")), self._transform(*pair)]
        rest = replace(problem, src=replace(problem.src, data=staged))
        return [self._transform(*pair), *dispatch(self.device, rest, scratch.nested("plain"))]

    def _transform(self, plain: Matrix, blocked: Matrix, batch: int) -> Step:
        src, dst = (plain, blocked) if self.packs else (blocked, plain)
        require(
            blocked.order == "col32" or (self.packs and dst.dtype.bits == 8),
            f"it can only write {blocked.order}, and only with 8 bits",
        )
        return Transform(open_library(self.device), src, dst, batch)


def _matrices(plain: Operand, blocked: Operand) -> tuple[Matrix, Matrix, int] | None:
    """Both as batches of matrices, and their count; None if the plain one is no such batch."""
    for flat, turned in ((plain, blocked), (plain.mT, blocked.mT)):
        rows, cols = turned.dims[-2:]
        for order in ORDERS:
            if tiles := tiled(turned, rows, cols, order):
                if matrix := column_major(flat.mT, cols, rows):
                    matrix = replace(matrix, rows=rows, cols=cols, order="row")
                matrix = matrix or column_major(flat, rows, cols)
                if not matrix or plain.desc.is_padded:
                    return None
                batch = blocked.dims[0] if blocked.desc.rank == 3 else 1
                return _batched(matrix, plain), _batched(tiles, blocked), batch
    raise Decline(f"the blocked side is not in {', '.join(ORDERS)}, or one of them transposed")


def _batched(matrix: Matrix, operand: Operand) -> Matrix:
    step = next(iter(batch_strides(operand.desc)), 0)
    return replace(matrix, dtype=CARRIERS[matrix.dtype.bits][0], batch_stride=step or 0)


@recomputed
def _layouts(library: Library, src: Matrix, dst: Matrix, batch: int) -> tuple[int, int, object]:
    """The handles of both layouts, and what keeps them valid."""
    layouts = [library.layout(matrix, batch) for matrix in (src, dst)]
    return layouts[0].handle, layouts[1].handle, layouts


class Transform(Step):
    """dst = 1 × src. The library zeroes the padding of a tiled dst."""

    def __init__(self, library: Library, src: Matrix, dst: Matrix, batch: int) -> None:
        self.library = library
        self.names = src.name, dst.name
        self.scale_type = CARRIERS[src.dtype.bits][1]
        self.operation = library.describe("matrix_transform_desc", CUDA_TYPES[self.scale_type])
        self.src, self.dst, self.layouts = _layouts(library, src, dst, batch)

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        src, dst = (addresses[name] for name in self.names)
        transform = self.library.native("MatrixTransform")(
            self.library.handle,
            self.operation.handle,
            *(scalar(1, self.scale_type), src, self.src),
            *(scalar(0, self.scale_type), 0, 0),
            *(dst, self.dst),
            STREAM,
            owner=(self.operation, self.layouts),
        )
        return [transform]
