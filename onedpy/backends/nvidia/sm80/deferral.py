"""The large problems that cuBLASLt takes far faster than mma.sync can, on some cards.

These limits follow from the cards' published rates, and have not been timed on them.
"""

from __future__ import annotations

from onedpy.backends.gpu.gemm.mainloop import FP8
from onedpy.backends.nvidia.capabilities import (
    ADA,
    GEFORCE_BLACKWELL_MAJOR,
    SERVER_BLACKWELL_MAJORS,
)
from onedpy.backends.nvidia.gemm.deferral import may_defer
from onedpy.primitives.problem import Matmul

MANY_ROWS = 256
"""From so many rows on, a matmul is bound by the matrix units."""
MAX_SCALE_BLOCK = 32


def suits_cublaslt(capability: tuple[int, int], problem: Matmul) -> bool:
    if capability[0] in SERVER_BLACKWELL_MAJORS:
        is_faster = True
    elif capability < ADA:  # It widens fp8 once, where each of our warps would do it again.
        is_faster = all(t.dtype in FP8 and t.is_bare for t in problem.inputs)
    else:
        is_faster = capability[0] == GEFORCE_BLACKWELL_MAJOR and _is_block_scaled(problem)
    return is_faster and may_defer(problem) and problem.m >= MANY_ROWS


def _is_block_scaled(problem: Matmul) -> bool:
    """Whether both inputs are narrow floats with a narrow scale for every few elements of K."""
    return all(
        t.scales
        and not t.dtype.is_integer
        and max(t.dtype.bits, t.scales.dtype.bits) <= 8
        and t.scales.group(k) <= MAX_SCALE_BLOCK
        for t, k in zip(problem.inputs, (-1, -2), strict=True)
    )
