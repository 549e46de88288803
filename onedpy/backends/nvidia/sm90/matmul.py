"""The Hopper matmul: the GEMM planner, applied to the H100 and its kernels."""

from __future__ import annotations

from onedpy.backends.gpu.gemm.matmul import TensorCoreMatmul
from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.sm90.architecture import H100
from onedpy.backends.nvidia.sm90.deferral import suits_cublaslt
from onedpy.backends.nvidia.sm90.launch import HopperGemm
from onedpy.backends.nvidia.sm90.source import HopperSource
from onedpy.execution.implementation import Rank, Step
from onedpy.primitives.problem import Matmul


class HopperMatmul(TensorCoreMatmul[CudaDevice]):
    """wgmma fed by TMA, with the whole epilogue in the same launch."""

    name = "sm90"
    arch = H100

    @property
    def sms(self) -> int:
        return self.device.multiprocessors

    def gemm(
        self, problem: Matmul, shape: GemmShape, tiling: Tiling, precompiled: tuple[Tiling, ...]
    ) -> Step:
        source = HopperSource(problem, self.declared, tiling.mainloop)
        planner = self._planner(tiling.mainloop)
        return HopperGemm(self.device, source, shape, tiling, planner, precompiled)

    def rank(self, problem: Matmul) -> Rank:
        return Rank.SECOND if suits_cublaslt(self, problem) else Rank.FIRST
