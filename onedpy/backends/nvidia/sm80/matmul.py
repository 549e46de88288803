"""The mma.sync matmul: the GEMM planner, applied to a card's limits and these kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Self

from onedpy.backends.gpu.gemm.architecture import CHUNK_BYTES
from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.backends.nvidia.capabilities import HOPPER
from onedpy.backends.nvidia.cublaslt.matmul import CublasLtMatmul
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.gemm.deferral import may_defer, suits_plain_floats
from onedpy.backends.nvidia.gemm.launch import Gemm
from onedpy.backends.nvidia.gemm.matmul import NvidiaMatmul
from onedpy.backends.nvidia.sm80.architecture import describe
from onedpy.backends.nvidia.sm80.copies import MAX_BYTES, MAX_K
from onedpy.backends.nvidia.sm80.deferral import suits_cublaslt
from onedpy.backends.nvidia.sm80.source import AmpereSource
from onedpy.execution.implementation import (
    Addresses,
    Decline,
    Rank,
    Standby,
    Step,
    require,
    schedule,
)
from onedpy.memory.layout import RUNTIME
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.problem import Matmul
from onedpy.runtime.launch import Block, Launch


class AmpereGemm(Gemm[AmpereSource]):
    source_class = AmpereSource

    def launch_all(
        self, gemms: Sequence[tuple[Self, Addresses]], tiling: Tiling, whole: GemmShape
    ) -> Sequence[Launch]:
        arguments, blocks = self.arguments(gemms, tiling, whole)
        return [self.kernel_launch(tiling, len(gemms), blocks, [Block(arguments).at()])]


class AmpereMatmul(NvidiaMatmul):
    """mma.sync fed by cp.async, with the whole epilogue in the same launch."""

    name = "sm80"
    step_class = AmpereGemm

    def __init__(self, device: CudaDevice, problem: Matmul) -> None:
        self.arch = describe(
            device.capability, device.shared_bytes_per_sm, device.dram_bytes_per_cycle
        )
        super().__init__(device, problem)

    def tap_bytes(self) -> int:
        return CHUNK_BYTES

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        """With a runtime M no rank suits every shape, so cuBLASLt is handed those that it is for.

        Our own steps stand by even then, so that a larger shape never books less, and so that the
        nominal one prepares both.
        """
        steps = super().schedule(problem, scratch)
        declared = self.declared
        only_m_varies = declared.m == RUNTIME and RUNTIME not in (declared.k, declared.n)
        if only_m_varies and suits_cublaslt(self.device.capability, problem):
            with contextlib.suppress(Decline):
                library = CublasLtMatmul(self.device, declared)
                theirs = schedule(library, problem, scratch.nested("cublaslt"))
                return [*theirs, *map(Standby, steps)]
        return steps

    def gemm(
        self, problem: Matmul, shape: GemmShape, tiling: Tiling, precompiled: tuple[Tiling, ...]
    ) -> Step:
        src = problem.unfolding.image if problem.unfolding else problem.src
        for tensor in (src, problem.weights):
            require(tensor.desc.size < MAX_BYTES, f"an input is over {MAX_BYTES >> 30} GiB")
        require(shape.k <= MAX_K, f"K is over {MAX_K}")
        return super().gemm(problem, shape, tiling, precompiled)

    def rank(self, problem: Matmul) -> Rank:
        if self.device.capability == HOPPER:
            return Rank.LAST
        is_slower = self.declared.m != RUNTIME and suits_cublaslt(self.device.capability, problem)
        is_slower = is_slower or (may_defer(problem) and suits_plain_floats(self, problem))
        return Rank.SECOND if is_slower else Rank.FIRST
