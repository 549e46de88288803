"""The Hopper matmul: the GEMM planner, applied to the H100 and its kernels."""

from __future__ import annotations

from onedpy.backends.nvidia.gemm.architecture import SWIZZLE_BYTES
from onedpy.backends.nvidia.gemm.matmul import NvidiaMatmul
from onedpy.backends.nvidia.sm90.architecture import H100
from onedpy.backends.nvidia.sm90.deferral import suits_cublaslt
from onedpy.backends.nvidia.sm90.launch import HopperGemm
from onedpy.execution.implementation import Rank
from onedpy.primitives.problem import Matmul


class HopperMatmul(NvidiaMatmul):
    """wgmma fed by TMA, with the whole epilogue in the same launch."""

    name = "sm90"
    arch = H100
    tap_bytes = SWIZZLE_BYTES
    step_class = HopperGemm

    def rank(self, problem: Matmul) -> Rank:
        return Rank.SECOND if suits_cublaslt(self, problem) else Rank.FIRST
