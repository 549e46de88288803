"""What the two families' matmuls share."""

from __future__ import annotations

from typing import Any, ClassVar

from onedpy.backends.gpu.gemm.matmul import TensorCoreMatmul
from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.gemm.launch import Gemm
from onedpy.execution.implementation import Step
from onedpy.primitives.problem import Matmul


class NvidiaMatmul(TensorCoreMatmul[CudaDevice]):
    step_class: ClassVar[type[Gemm[Any]]]

    @property
    def sms(self) -> int:
        return self.device.multiprocessors

    def gemm(
        self, problem: Matmul, shape: GemmShape, tiling: Tiling, precompiled: tuple[Tiling, ...]
    ) -> Step:
        source = self.step_class.source_class(problem, self.declared, tiling.mainloop)
        planner = self._planner(tiling.mainloop)
        return self.step_class(self.device, source, shape, tiling, planner, precompiled)
