"""The CPU's implementations, in the order that they are tried."""

from typing import Any

from onedpy.backends.cpu import attention, indexing, reference, reference_rows, rows
from onedpy.backends.cpu.blas import NumpyMatmul
from onedpy.backends.cpu.device import CpuDevice
from onedpy.backends.cpu.matmul import CompiledMatmul
from onedpy.backends.cpu.reference import Reference, ReferenceMatmul, ReferenceReorder
from onedpy.backends.cpu.reorder import CompiledReorder
from onedpy.backends.cpu.small import Small, SmallMatmul
from onedpy.backends.routed import Routed
from onedpy.backends.scattered import QuantizingScatter
from onedpy.jit.isa import AVX512

# At a plain GEMM, NumPy's BLAS is faster than every compiled kernel except the AVX-512 one.
_MATMULS: list[type[Any]] = sorted(
    (NumpyMatmul, *CompiledMatmul.for_each_isa()), key=lambda kind: kind.name != AVX512.name
)


def open_device(index: int) -> CpuDevice:
    device = CpuDevice(index)
    matmuls: tuple[type[Any], ...] = SmallMatmul, *_MATMULS, ReferenceMatmul
    functions: dict[str, Any] = indexing.FUNCTIONS | reference_rows.FUNCTIONS

    def row_kernels(kind: str) -> tuple[type[Any], ...]:
        return Small.of(functions[kind]), *rows.IMPLEMENTATIONS[kind].for_each_isa()

    device.implementation_lists = {
        "matmul": matmuls,
        "routed_matmul": Routed.of(matmuls),
        "elementwise": (
            Small.of(reference.reorder),
            *CompiledReorder.for_each_isa(),
            ReferenceReorder,
        ),
        **{kind: (Reference.of(function),) for kind, function in functions.items()},
        **{k: (*row_kernels(k), Reference.of(functions[k])) for k in rows.IMPLEMENTATIONS},
        "attention": attention.IMPLEMENTATIONS,
        "scatter": (*row_kernels("scatter"), QuantizingScatter, Reference.of(indexing.scatter)),
    }
    return device
