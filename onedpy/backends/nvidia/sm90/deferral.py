"""The problems at which cuBLASLt is at least as fast as our kernels."""

from __future__ import annotations

from typing import Any

from onedpy.backends.blas.fusion import may_be_dst
from onedpy.backends.gpu.gemm.mainloop import FP8, HALVES
from onedpy.backends.gpu.gemm.matmul import TensorCoreMatmul
from onedpy.memory.dtypes import DataType
from onedpy.primitives.epilogue import BinaryStage, EltwiseStage
from onedpy.primitives.problem import Matmul

LAUNCH_BOUND_CYCLES = 14_000
"""A kernel this short ends before the host could have called cuBLASLt, which takes 10 µs."""
FEW_ROWS, WIDE = 16, 8192
"""With few rows and columns enough for every SM, ours reads the weights as fast or faster."""
BLOCK_SCALE_ROWS = 512
"""From here on, it is a few percent ahead with block scales that it can read as they are."""
COPIED_SCALE_ROWS = 2048
"""From here on, that lead outweighs the launches that transpose them for it."""


def suits_cublaslt(ours: TensorCoreMatmul[Any], problem: Matmul) -> bool:
    (src, weights), declared = problem.inputs, ours.declared
    if problem.offsets or problem.attr.batch_invariant or problem.dst.desc.is_empty:
        return False
    if weights.dtype in HALVES and src.is_bare and weights.is_bare:
        if ours.copies_inputs(problem):
            return True
        is_fixed = not declared.is_runtime
        only_reads = problem.m <= FEW_ROWS and problem.n >= WIDE
        is_ours = is_fixed and (only_reads or ours.cycles(problem) < LAUNCH_BOUND_CYCLES)
        return _fuses(problem) and not is_ours
    if problem.epilogue or not (_fuses(problem) and _has_block_scales(problem)):
        return False
    are_ready = all(t.scales and t.scales.desc.axes[-2] == (1, ()) for t in problem.inputs)
    return declared.m >= (BLOCK_SCALE_ROWS if are_ready else COPIED_SCALE_ROWS)


def _fuses(problem: Matmul) -> bool:
    """Whether the epilogue is at most a bias of dst's own type, and then ReLU or GELU."""
    stages = list(problem.epilogue)
    match stages:
        case [BinaryStage("add", bias), *_] if bias.dtype is problem.dst.dtype and not bias.varies(
            -2
        ):
            if may_be_dst(bias, problem.dst.data):
                return False
            del stages[0]
    match stages:
        case [] | [EltwiseStage("relu", 0.0)] | [EltwiseStage("gelu_tanh")]:
            return problem.dst.dtype in (*HALVES, DataType.f32)
    return False


def _has_block_scales(problem: Matmul) -> bool:
    src, weights = (tensor.scales for tensor in problem.inputs)
    if not (src and weights and src.dtype is weights.dtype is DataType.f32):
        return False
    types = {tensor.dtype for tensor in problem.inputs}
    is_whole = problem.m % 4 == problem.n % 16 == problem.k % 128 == 0
    is_fp8 = DataType.f8_e4m3 in types and types <= set(FP8)
    return is_fp8 and is_whole and (src.groups, weights.groups) == ((1, 128), (128, 128))
