"""Matmuls on cuBLASLt: column-major on every card, and in tiled orders on compute capability 8."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from onedpy.backends.blas.gemm import Gemm
from onedpy.backends.blas.mode import Mode
from onedpy.backends.blas.planner import BlasMatmul
from onedpy.backends.nvidia.cublaslt.call import CublasLtGemm, Defective, GemmCall
from onedpy.backends.nvidia.cublaslt.library import MAX_ALGORITHMS, open_library
from onedpy.backends.nvidia.cublaslt.modes import IMMA, NVFP4, column_major_modes
from onedpy.backends.nvidia.cublaslt.signs import without_negative_scales
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.execution.implementation import Decline, Relocated, Step, require
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.problem import Matmul

BELOW_TMA_ALIGNMENT = 8
"""TMA needs addresses that are multiples of 16 bytes."""


class CublasLtMatmul(BlasMatmul[CudaDevice]):
    """Always deterministic: no algorithm of cuBLASLt's depends on the order in which blocks end."""

    name = "cublaslt"
    algorithm_index = 0
    """Which of the heuristic's results to use."""

    def modes(self) -> Sequence[Mode]:
        return column_major_modes(self.device.capability)

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        mode = self._admissible(problem)[0]
        if mode.block_scales != NVFP4:
            return super().schedule(problem, scratch)
        problem, copies = without_negative_scales(
            self.device, mode, problem, scratch.nested("signs")
        )
        return [*copies, *super().schedule(problem, scratch)]

    def call(self, gemm: Gemm, scratch: Scratchpad) -> Sequence[Step]:
        try:
            return self._call(gemm, scratch)
        except Defective as defect:
            # For addresses that TMA cannot take, the heuristic offers its older kernels.
            alignment = math.gcd(gemm.address_alignment, BELOW_TMA_ALIGNMENT)
            try:
                return self._call(replace(gemm, address_alignment=alignment), scratch)
            except Decline:
                raise defect from None

    def _call(self, gemm: Gemm, scratch: Scratchpad) -> Sequence[Step]:
        call = GemmCall(open_library(self.device), gemm, self.declared.attr.is_relaxed)
        choice = call.choose(self.workspace_limit(gemm), self.algorithm_index)
        workspace = self.book_workspace(scratch, gemm, choice.workspace_size)
        return [CublasLtGemm(call, choice, workspace)]

    def variants(self, problem: Matmul) -> Iterable[Self]:
        # The heuristic's order differs from shape to shape, so only a fixed shape is tuned.
        if self.is_runtime:
            return
        for index in range(1, MAX_ALGORITHMS):
            other = copy.copy(self)
            other.algorithm_index, other.variant = index, f"algorithm {index}"
            steps = (
                s.step for s in other.schedule(problem, Scratchpad()) if isinstance(s, Relocated)
            )
            if index not in (
                s.choice.algorithm_index for s in steps if isinstance(s, CublasLtGemm)
            ):
                return
            yield other


class ImmaMatmul(CublasLtMatmul):
    """Weights and dst in COL32 of their transposes, and src in COL32_2R_4R4."""

    name = "cublaslt_imma"

    def __init__(self, device: CudaDevice, problem: Matmul) -> None:
        require(device.capability[0] == 8, "tiled orders need compute capability 8.x")
        require(problem.is_integer, "tiled orders are for integers")
        tensors = *problem.inputs, problem.dst
        require(
            any(tensor.desc.strides is None for tensor in tensors),
            "src, weights and dst are all plain, and would all be copied",
        )
        super().__init__(device, problem)

    def modes(self) -> Sequence[Mode]:
        return (IMMA,)
