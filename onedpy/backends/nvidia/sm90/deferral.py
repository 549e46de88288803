"""The problems at which cuBLASLt is at least as fast as our Hopper kernels."""

from __future__ import annotations

from typing import Any

from onedpy.backends.gpu.gemm.mainloop import FP8
from onedpy.backends.gpu.gemm.matmul import TensorCoreMatmul
from onedpy.backends.nvidia.gemm.deferral import fuses, may_defer, suits_plain_floats
from onedpy.memory.dtypes import DataType
from onedpy.primitives.problem import Matmul

BLOCK_SCALE_ROWS = 512
"""From here on, it is a few percent ahead with block scales that it can read as they are."""
COPIED_SCALE_ROWS = 2048
"""From here on, that lead outweighs the launches that transpose them for it."""


def suits_cublaslt(ours: TensorCoreMatmul[Any], problem: Matmul) -> bool:
    if not may_defer(problem):
        return False
    if problem.epilogue or not (fuses(problem) and _has_block_scales(problem)):
        return suits_plain_floats(ours, problem)
    are_ready = all(t.scales and t.scales.desc.axes[-2] == (1, ()) for t in problem.inputs)
    return ours.declared.m >= (BLOCK_SCALE_ROWS if are_ready else COPIED_SCALE_ROWS)


def _has_block_scales(problem: Matmul) -> bool:
    src, weights = (tensor.scales for tensor in problem.inputs)
    if not (src and weights and src.dtype is weights.dtype is DataType.f32):
        return False
    types = {tensor.dtype for tensor in problem.inputs}
    is_whole = problem.m % 4 == problem.n % 16 == problem.k % 128 == 0
    is_fp8 = DataType.f8_e4m3 in types and types <= set(FP8)
    return is_fp8 and is_whole and (src.groups, weights.groups) == ((1, 128), (128, 128))
