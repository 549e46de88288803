"""The problems that Blackwell's matrix units take far faster through cuBLASLt than by mma.sync.

These limits follow from the cards' published rates, and have not been timed on them.
"""

from __future__ import annotations

from onedpy.backends.nvidia.gemm.deferral import may_defer
from onedpy.primitives.problem import Matmul

MANY_ROWS = 256
"""With more rows than this, a matmul is bound by the matrix units."""
TCGEN05 = (10, 11)
"""In these generations, mma.sync reaches only a fraction of the rate of the newer instructions."""
BLOCK_SCALED_MMA = 12
"""This one has mma.sync at the full rate, and forms of it that apply MX and NVFP4 scales."""
MAX_SCALE_BLOCK = 32


def needs_newer_units(capability: tuple[int, int], problem: Matmul) -> bool:
    major, _ = capability
    if major < min(TCGEN05) or not may_defer(problem) or problem.m <= MANY_ROWS:
        return False
    return major in TCGEN05 or (major == BLOCK_SCALED_MMA and _is_block_scaled(problem))


def _is_block_scaled(problem: Matmul) -> bool:
    """Whether both inputs are narrow floats with a narrow scale for every few elements of K."""
    return all(
        t.scales
        and not t.dtype.is_integer
        and max(t.dtype.bits, t.scales.dtype.bits) <= 8
        and t.scales.group(k) <= MAX_SCALE_BLOCK
        for t, k in zip(problem.inputs, (-1, -2), strict=True)
    )
