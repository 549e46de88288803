"""The CPU's implementations, in the order that they are tried."""

from typing import Any

from onedpy.backends.cpu.blas import BlasMatmul
from onedpy.backends.cpu.isa import AVX512
from onedpy.backends.cpu.matmul import CompiledMatmul
from onedpy.backends.cpu.reference import ReferenceMatmul, ReferenceReorder
from onedpy.backends.cpu.reorder import CompiledReorder
from onedpy.backends.cpu.small import SmallMatmul, SmallReorder

# A BLAS beats the kernels at a plain GEMM, except for those of AVX-512.
_MATMULS: list[type[Any]] = sorted(
    (BlasMatmul, *CompiledMatmul.for_each_isa()), key=lambda plan: plan.name != AVX512.name
)

IMPLEMENTATIONS: dict[str, tuple[type[Any], ...]] = {
    "matmul": (SmallMatmul, *_MATMULS, ReferenceMatmul),
    "reorder": (SmallReorder, *CompiledReorder.for_each_isa(), ReferenceReorder),
}
