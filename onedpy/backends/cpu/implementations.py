"""The CPU's implementations, in the order that they are tried."""

from typing import Any

from onedpy.backends.cpu import attention, indexing, reference_rows
from onedpy.backends.cpu.blas import NumpyMatmul
from onedpy.backends.cpu.device import CpuDevice
from onedpy.backends.cpu.matmul import CompiledMatmul
from onedpy.backends.cpu.reference import Reference, ReferenceMatmul, ReferenceReorder
from onedpy.backends.cpu.reorder import CompiledReorder
from onedpy.backends.cpu.small import SmallMatmul, SmallReorder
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
    device.implementation_lists = {
        "matmul": matmuls,
        "routed_matmul": Routed.of(matmuls),
        "elementwise": (SmallReorder, *CompiledReorder.for_each_isa(), ReferenceReorder),
        **{kind: (Reference.of(function),) for kind, function in functions.items()},
        "attention": attention.IMPLEMENTATIONS,
        "scatter": (QuantizingScatter, Reference.of(indexing.scatter)),
    }
    return device
