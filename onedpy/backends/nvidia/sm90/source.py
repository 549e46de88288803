"""Hopper's part of a GEMM kernel's source."""

from __future__ import annotations

from onedpy.backends.gpu.gemm.mainloop import Mainloop
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.gemm.source import GemmSource, Parts, cuh
from onedpy.backends.nvidia.sm90 import registers, wgmma
from onedpy.backends.nvidia.sm90.tensor_map import TmaTensor, src_row_bytes
from onedpy.primitives.problem import Matmul


class HopperSource(GemmSource):
    def __init__(self, problem: Matmul, declared: Matmul, mainloop: Mainloop) -> None:
        self.src = TmaTensor.of_src(problem.src.desc)
        self.weights = TmaTensor.of_weights(problem.weights.desc, mainloop)
        batch_strides = {"src": self.src.batch_strides, "weights": self.weights.batch_strides}
        super().__init__(problem, declared, mainloop, batch_strides)

    def threads(self, tiling: Tiling) -> int:
        return registers.threads(tiling)

    def holds_weights(self, tiling: Tiling) -> bool:
        return registers.holds_weights(tiling)

    def own_parts(self, tiling: Tiling) -> Parts:
        mainloop = "blockwise" if tiling.blockwise else self.mainloop.kind
        im2col = ["im2col"] * bool(self.problem.unfolding)
        return Parts(
            instructions=cuh("sm90", "instructions"),
            pipeline=wgmma.definitions(tiling) + "\n" + cuh("sm90", "pipeline"),
            mainloop=cuh("sm90", f"mainloop_{mainloop}", *im2col, "producer"),
            kernel=cuh("sm90", *["epilogue_blockwise"] * tiling.blockwise, "matmul"),
        )

    def own_constants(self, tiling: Tiling) -> dict[str, int]:
        subtile_rows = self.epilogue.subtile_rows(tiling)
        # Spare registers can hold the epilogue's operands during the mainloop, and then subtiles
        # of one tile during the mainloop of the next.
        spare = registers.spare(tiling) - self.epilogue.registers(subtile_rows)
        scale_registers = registers.MAINLOOP_REGISTERS // 2 if self.mainloop.group_size else 0
        subtiles = tiling.block_m // subtile_rows
        deferred = min(spare // registers.accumulators(subtile_rows), subtiles - 1)
        return {
            "CLUSTERED": tiling.multicast * tiling.split_k > 1,
            "SRC_ROW_BYTES": src_row_bytes(self.problem.unfolding),
            "MMA_ROWS": registers.mma_rows(tiling),
            "BLOCKWISE": tiling.blockwise,
            "USES_MMA_SYNC": tiling.uses_mma_sync,
            "GROUPS_IN_FLIGHT": registers.groups_in_flight(tiling),
            "EPILOGUE_BUFFER_OFFSET": tiling.stages * tiling.k_tile_bytes,
            "ONLY_ROUNDS": self.epilogue.only_rounds,
            "PRELOAD_OPERANDS": spare >= scale_registers,
            "OVERLAPPED_SUBTILES": deferred + 1 if tiling.overlaps_epilogue and deferred > 0 else 0,
        }
