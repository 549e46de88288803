"""Assembles a kernel's source from constants, generated definitions and the files in kernels/."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import NamedTuple

from onedpy.backends.gpu.device import KernelSource
from onedpy.backends.gpu.gemm import codegen
from onedpy.backends.gpu.gemm.access import AccessPatterns
from onedpy.backends.gpu.gemm.arguments import GemmArguments
from onedpy.backends.gpu.gemm.epilogue import Epilogue
from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.gpu.portable.builder import kernel_source
from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.sm90 import dequantization, registers, wgmma
from onedpy.backends.nvidia.sm90.tensor_map import TmaTensor, WeightsBox
from onedpy.concurrency import cached_property
from onedpy.memory.dtypes import DataType
from onedpy.primitives.problem import Matmul


class Header(NamedTuple):
    """The 32-bit fields that the kernel's `Args` starts with."""

    m: int
    n: int
    k: int
    k_tiles: int
    batches: int
    box_rows: int
    """The rows of src in one TMA load."""
    early_pdl_trigger: bool
    """Whether the next kernel may launch before this one's blocks have ended."""
    first_block: int
    blocks: int
    """In a launch of several siblings, these two say which of its blocks are this problem's."""


@cache
def hopper_source(name: str) -> str:
    return resources.files(__package__).joinpath("kernels", f"{name}.cuh").read_text("utf-8")


class GemmSource:
    """The source, in any tiling, for a problem whose operands the kernel can use as they are."""

    def __init__(self, problem: Matmul, declared: Matmul, mainloop: Mainloop) -> None:
        self.problem = problem
        self.mainloop = mainloop
        self.src = TmaTensor.of_src(problem.src.desc)
        self.weights = TmaTensor.of_weights(problem.weights.desc, mainloop)
        self.epilogue = Epilogue(problem, mainloop, AccessPatterns(declared))
        batch_strides = {"src": self.src.batch_strides, "weights": self.weights.batch_strides}
        self.arguments = GemmArguments(self.epilogue, batch_strides)

    def kernel(self, tiling: Tiling, siblings: int = 1) -> KernelSource:
        """The kernel that runs so many problems of this kind, on one src, in one launch."""
        # Tilings could differ in the products and sums that the compiler chooses to contract.
        may_contract = not self.problem.attr.batch_invariant
        text = f"#define SIBLINGS {siblings}\n{self._text(tiling)}"
        return KernelSource("matmul", text, may_contract, tiling.shared_bytes)

    def gathers(self, tiling: Tiling) -> bool:
        """Whether the kernel follows `src_rows` itself. If not, src's rows are already in order."""
        return bool(self.problem.src_rows) and tiling.can_gather

    def _text(self, tiling: Tiling) -> str:
        mainloop = self.mainloop
        batch_functions, scale_operands, epilogue = self._generated
        constants = self._problem_constants | self._tiling_constants(tiling)
        return "\n".join(
            [
                f"// {tiling}",
                *(f"#define {name} {int(value)}" for name, value in constants.items()),
                f'#define HALF "{mainloop.src}"',
                nvrtc.DIALECT,
                "typedef u64 index_t;",
                *map(kernel_source, ("types.h", "access.h")),
                hopper_source("ptx"),
                self.arguments.slots.struct_declaration(Header._fields),
                batch_functions,
                hopper_source("experts") if self.problem.offsets else "",
                hopper_source("tile_scheduler"),
                wgmma.definitions(tiling),
                *map(hopper_source, ("pipeline", "accumulators", "epilogue_operands")),
                scale_operands,
                hopper_source("scales"),
                *map(hopper_source, _mainloop_files(tiling)),
                hopper_source("producer"),
                epilogue,
                hopper_source("epilogue"),
                hopper_source("epilogue_blockwise") if tiling.blockwise else "",
                hopper_source("matmul"),
            ]
        )

    @cached_property
    def _generated(self) -> tuple[str, str, str]:
        """The definitions that depend on the problem, and not on the tiling."""
        return (
            codegen.batch_functions(self.arguments),
            codegen.scale_operands(self.epilogue, self.arguments),
            codegen.EpiloguePrinter(self.epilogue, self.arguments).source(),
        )

    @cached_property
    def _problem_constants(self) -> dict[str, int]:
        problem, mainloop, patterns = self.problem, self.mainloop, self.epilogue.patterns
        src_scales = problem.src.scales
        is_mixed = mainloop.kind is MainloopKind.MIXED_INPUT
        return (dequantization.constants(problem, mainloop.src) if is_mixed else {}) | {
            "USES_DOUBLE": True,
            "GROUPED": bool(problem.offsets),
            "CONVERTS_WEIGHTS": mainloop.converts_weights,
            "PACKED_WEIGHTS": mainloop.order is WeightsOrder.PACKED,
            "WIDENS": mainloop.widens,
            "SCALED": bool(mainloop.group_size),
            "SRC_BYTES": mainloop.src.bits // 8,
            "SRC_SIGNED": mainloop.src is DataType.s8,
            "SRC_INTEGER": mainloop.src.is_integer,
            "WEIGHT_BITS": mainloop.weights.bits,
            "WEIGHTS_N_MAJOR": mainloop.order is WeightsOrder.N_MAJOR,
            "WEIGHTS_SIGNED": mainloop.weights.is_integer and mainloop.weights.min < 0,
            "ROW_SCALES": mainloop.row_scales,
            "ROW_ZERO_POINTS": mainloop.row_zero_points,
            "COLUMN_WORDS": int(mainloop.column_words),
            "SUBTRACTS_ZERO_POINTS": mainloop.subtracts_zero_points,
            "COLUMN_SUMS": mainloop.column_sums,
            "ROW_SUMS": mainloop.row_sums,
            "SRC_SCALES_K_MAJOR": bool(src_scales and patterns.is_contiguous(src_scales)),
            "DST_BYTES": problem.dst.dtype.bits // 8,
            "ONLY_ROUNDS": self.epilogue.only_rounds,
            "VECTOR_WIDTH": self.epilogue.vector_width,
        }

    def _tiling_constants(self, tiling: Tiling) -> dict[str, int]:
        mainloop, subtile_rows = self.mainloop, self.epilogue.subtile_rows(tiling)
        # Spare registers can hold the epilogue's operands during the mainloop, and then subtiles
        # of one tile during the mainloop of the next.
        spare = registers.spare(tiling) - self.epilogue.registers(subtile_rows)
        scale_registers = registers.MAINLOOP_REGISTERS // 2 if mainloop.group_size else 0
        subtiles = tiling.block_m // subtile_rows
        deferred = min(spare // registers.accumulators(subtile_rows), subtiles - 1)
        overlaps = mainloop.kind is MainloopKind.DIRECT and tiling.split_k == 1 and deferred > 0
        box = WeightsBox.of(tiling)
        return {
            "THREADS": registers.threads(tiling),
            "BLOCKS_PER_SM": tiling.blocks_per_sm,
            "WARPGROUPS": tiling.warpgroups,
            "K_SLICES": tiling.k_slices,
            "MULTICAST": tiling.multicast,
            "SPLIT_K": tiling.split_k,
            "CLUSTERED": tiling.multicast * tiling.split_k > 1,
            "BLOCK_M": tiling.block_m,
            "MMA_ROWS": registers.mma_rows(tiling),
            "SUBTILE_ROWS": subtile_rows,
            "BLOCK_M_STEP": tiling.arch.block_m_step,
            "VARIABLE_M": tiling.variable_m,
            "WEIGHTS_IN_REGISTERS": registers.holds_weights(tiling),
            "GATHERS": self.gathers(tiling),
            "BLOCKWISE": tiling.blockwise,
            "USES_MMA_SYNC": tiling.uses_mma_sync,
            "SWIZZLE_ATOMS": tiling.swizzle_atoms,
            "WEIGHT_BOX_K": box.k,
            "WEIGHT_ROW_BYTES": box.width,
            "STAGES": tiling.stages,
            "GROUP_K": tiling.group_k,
            "GROUPS_IN_FLIGHT": registers.groups_in_flight(tiling),
            "SCALE_K_TILES": tiling.scale_k_tiles,
            "EPILOGUE_BUFFER_BYTES": tiling.epilogue_buffer_bytes,
            "SHARED_BYTES": tiling.shared_bytes,
            "PRELOAD_OPERANDS": spare >= scale_registers,
            "OVERLAPPED_SUBTILES": deferred + 1 if overlaps else 0,
        }


def _mainloop_files(tiling: Tiling) -> list[str]:
    mainloop = tiling.mainloop
    if tiling.blockwise:
        return ["mainloop_blockwise"]
    is_mixed = mainloop.kind is MainloopKind.MIXED_INPUT
    loads_bytes = registers.holds_weights(tiling) or mainloop.column_sums
    helpers = {
        "load_weights": is_mixed or loads_bytes,
        "widen": loads_bytes,
        "dequantize": is_mixed,
        "staged_scales": is_mixed,
        "promotion": mainloop.kind is MainloopKind.PROMOTED,
    }
    return [*(name for name, is_used in helpers.items() if is_used), f"mainloop_{mainloop.kind}"]
