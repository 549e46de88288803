"""The problems at which cuBLASLt is at least as fast as either family of our kernels."""

from __future__ import annotations

from typing import Any

from onedpy.backends.blas.fusion import may_be_dst
from onedpy.backends.gpu.gemm.mainloop import HALVES
from onedpy.backends.gpu.gemm.matmul import TensorCoreMatmul
from onedpy.memory.dtypes import DataType
from onedpy.primitives.epilogue import BinaryStage, EltwiseStage
from onedpy.primitives.problem import Matmul

LAUNCH_BOUND_CYCLES = 14_000
"""A kernel this short ends before the host could have called cuBLASLt, which takes 10 µs."""
FEW_ROWS, WIDE = 16, 8192
"""With few rows and columns enough for every SM, ours reads the weights as fast or faster."""


def may_defer(problem: Matmul) -> bool:
    is_ours_alone = problem.offsets or problem.unfolding or problem.attr.batch_invariant
    return not (is_ours_alone or problem.dst.desc.is_empty)


def suits_plain_floats(ours: TensorCoreMatmul[Any], problem: Matmul) -> bool:
    """Whether it is a product of unquantised 16-bit floats that is best left to cuBLASLt."""
    src, weights = problem.inputs
    if not (weights.dtype in HALVES and src.is_bare and weights.is_bare):
        return False
    if ours.copies_inputs(problem):
        return True
    is_fixed = not ours.declared.is_runtime
    only_reads = problem.m <= FEW_ROWS and problem.n >= WIDE
    is_ours = is_fixed and (only_reads or ours.cycles(problem) < LAUNCH_BOUND_CYCLES)
    return fuses(problem) and not is_ours


def fuses(problem: Matmul) -> bool:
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
