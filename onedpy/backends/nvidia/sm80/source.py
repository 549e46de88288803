"""The mma.sync family's part of a GEMM kernel's source."""

from __future__ import annotations

from typing import cast

from onedpy.backends.gpu.gemm.architecture import CHUNK_BYTES
from onedpy.backends.gpu.gemm.mainloop import FP8, Mainloop, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.gemm.source import GemmSource, Parts, cuh
from onedpy.backends.nvidia.sm80.architecture import Ampere
from onedpy.backends.nvidia.sm80.copies import ChunkedTensor, TensorType
from onedpy.backends.nvidia.sm80.registers import accumulators, threads
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.problem import Matmul

MAX_PRELOADING_ACCUMULATORS = 16
"""With no more than these, a thread can hold the epilogue's operands during the mainloop."""
FEW_OPERAND_REGISTERS = 24
"""With no more than these, it can hold the next tile's while it stores one."""


class AmpereSource(GemmSource):
    def __init__(self, problem: Matmul, declared: Matmul, mainloop: Mainloop) -> None:
        src = ChunkedTensor.of_src(problem.src.data)
        weights = ChunkedTensor.of_weights(problem.weights.data, mainloop)
        batch_strides = {"src": src.batch_strides, "weights": weights.batch_strides}
        super().__init__(problem, declared, mainloop, batch_strides)
        self._tensors = []
        for name, tensor in (("Src", src), ("Weights", weights)):
            # A row may end within a chunk. One kernel serves every value of a runtime K.
            has_k = tensor is src or mainloop.order is WeightsOrder.K_MAJOR
            is_ragged = (has_k and declared.k == RUNTIME) or bool(tensor.width % CHUNK_BYTES)
            self._tensors.append(TensorType(name, tensor, self.arguments.slots, is_ragged))

    def threads(self, tiling: Tiling) -> int:
        return threads(tiling)

    def holds_weights(self, tiling: Tiling) -> bool:
        return True

    def own_parts(self, tiling: Tiling) -> Parts:
        mainloop = self.mainloop
        a, b = (dtype.removeprefix("f8_") for dtype in (mainloop.mma_weights, mainloop.src))
        types = f'#define A_TYPE "{a}"\n#define B_TYPE "{b}"'
        copiers = ["copier", "window_copier"] if self.problem.unfolding else ["copier"]
        return Parts(
            instructions=cuh("sm80", "instructions"),
            pipeline="\n".join(
                (types, *map(str, self._tensors), cuh("sm80", *copiers, "pipeline"))
            ),
            mainloop=cuh("sm80", "mma", f"mainloop_{mainloop.kind}"),
            kernel=cuh("sm80", "matmul"),
        )

    def own_constants(self, tiling: Tiling) -> dict[str, int]:
        mainloop, epilogue = self.mainloop, self.epilogue
        registers, dst = epilogue.registers(epilogue.subtile_rows(tiling)), self.problem.dst.desc
        has_few_operands = registers <= FEW_OPERAND_REGISTERS
        return {
            "TILES": tiling.tiles_per_warpgroup,
            "MULTIPLIES_FP8": cast(Ampere, tiling.arch).multiplies_fp8,
            "SRC_FP8": mainloop.src in FP8,
            "SRC_E5M2": mainloop.src is DataType.f8_e5m2,
            "WEIGHTS_E5M2": mainloop.mma_weights is DataType.f8_e5m2,
            "EPILOGUE_BUFFER_OFFSET": 0,
            "LOADS_OPERANDS_AHEAD": has_few_operands,
            "PRELOAD_OPERANDS": has_few_operands
            and accumulators(tiling) <= MAX_PRELOADING_ACCUMULATORS,
            "DST_BLOCK_M": dst.axes[-2].block,
            "DST_BLOCK_N": dst.axes[-1].block,
        }
