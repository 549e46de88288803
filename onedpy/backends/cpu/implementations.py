"""The CPU's implementations, in the order that they are tried."""

from typing import Any

from onedpy.backends.cpu import convolution, indexing, reference, reference_rows, rows, windows
from onedpy.backends.cpu.amx import AmxMatmul
from onedpy.backends.cpu.attention import CompiledAttention, SmallAttention
from onedpy.backends.cpu.blas import NumpyMatmul
from onedpy.backends.cpu.device import CpuDevice
from onedpy.backends.cpu.matmul import CompiledMatmul
from onedpy.backends.cpu.reference import Reference, ReferenceMatmul
from onedpy.backends.cpu.reorder import CompiledReorder
from onedpy.backends.cpu.small import Small, SmallMatmul
from onedpy.backends.nested.implementations import NESTED
from onedpy.backends.nested.routed import Routed
from onedpy.backends.nested.scattered import QuantizingScatter
from onedpy.jit.isa import AVX512, KNOWN

# At a plain GEMM, NumPy's BLAS is faster than every compiled kernel except the AVX-512 one.
_MATMULS: list[type[Any]] = sorted(
    (NumpyMatmul, *CompiledMatmul.for_each_isa()), key=lambda kind: kind.name != AVX512.name
)
if AVX512 in KNOWN:
    _MATMULS.insert(0, AmxMatmul)


def open_device(index: int) -> CpuDevice:
    device = CpuDevice(index)
    matmuls: tuple[type[Any], ...] = SmallMatmul, *_MATMULS, ReferenceMatmul
    functions: dict[str, Any] = indexing.FUNCTIONS | reference_rows.FUNCTIONS
    compiled: dict[str, Any] = {
        "elementwise": CompiledReorder,
        "attention": CompiledAttention,
        **rows.IMPLEMENTATIONS,
    }

    def tiers(kind: str, function: Any) -> tuple[type[Any], ...]:
        if kind not in compiled:
            return (Reference.of(function),)
        small = SmallAttention if kind == "attention" else Small.of(function)
        nesting = (QuantizingScatter,) * (kind == "scatter")
        kernels = compiled[kind].for_each_isa()
        return small, *kernels, *nesting, Reference.of(function)

    lists: dict[str, Any] = {
        "matmul": matmuls,
        "routed_matmul": Routed.of(matmuls),
        "elementwise": tiers("elementwise", reference.reorder),
        **{kind: tiers(kind, function) for kind, function in functions.items()},
        **windows.IMPLEMENTATIONS,
        **NESTED,
        "convolution": (*windows.CONVOLUTIONS, *convolution.CONVOLUTIONS),
    }
    device.implementation_lists = lists
    return device
