"""The Hopper matmul: the GEMM planner, applied to the H100 and its kernels."""

from __future__ import annotations

from onedpy.backends.gpu.gemm.mainloop import MainloopKind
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
    step_class = HopperGemm

    def tap_bytes(self) -> int:
        """The direct mainloop takes half an atom, unless it reads src itself to sum its rows."""
        only_multiplies = self.mainloop.kind is MainloopKind.DIRECT and not self.mainloop.row_sums
        return SWIZZLE_BYTES // 2 if only_multiplies else SWIZZLE_BYTES

    def rank(self, problem: Matmul) -> Rank:
        return Rank.SECOND if suits_cublaslt(self, problem) else Rank.FIRST
