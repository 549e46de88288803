"""Assembles a kernel's source from constants, generated definitions and the files in kernels/."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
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
from onedpy.backends.nvidia.gemm import dequantization
from onedpy.backends.nvidia.gemm.architecture import WARP_SIZE, WeightsBox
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
    """The rows of src that one block loads into a stage."""
    early_pdl_trigger: bool
    """Whether the next kernel may launch before this one's blocks have ended."""
    first_block: int
    blocks: int
    """In a launch of several siblings, these two say which of its blocks are this problem's."""


@cache
def cuh(folder: str, *names: str) -> str:
    """The text of some files in the kernels/ of one of this back end's folders."""
    kernels = resources.files("onedpy.backends.nvidia").joinpath(folder, "kernels")
    return "\n".join(kernels.joinpath(f"{name}.cuh").read_text("utf-8") for name in names)


class Parts(NamedTuple):
    """What a family of kernels adds to the shared source, in the order in which it comes."""

    instructions: str
    pipeline: str
    """It defines `Pipeline`, from which the shared code reads a stage."""
    mainloop: str
    kernel: str


class GemmSource(ABC):
    """The source, in any tiling, for a problem whose operands the kernel can use as they are."""

    def __init__(
        self,
        problem: Matmul,
        declared: Matmul,
        mainloop: Mainloop,
        batch_strides: Mapping[str, Sequence[int]],
    ) -> None:
        self.problem = problem
        self.mainloop = mainloop
        self.epilogue = Epilogue(problem, mainloop, AccessPatterns(declared))
        self.arguments = GemmArguments(self.epilogue, batch_strides)

    @abstractmethod
    def threads(self, tiling: Tiling) -> int:
        """The size of a block."""

    @abstractmethod
    def holds_weights(self, tiling: Tiling) -> bool:
        """Whether the direct or the promoted mainloop multiplies weights that are in registers."""

    @abstractmethod
    def own_constants(self, tiling: Tiling) -> dict[str, int]:
        """The constants that only this family has, or that it computes in its own way."""

    @abstractmethod
    def own_parts(self, tiling: Tiling) -> Parts: ...

    def kernel(self, tiling: Tiling, siblings: int = 1) -> KernelSource:
        """The kernel that runs so many problems of this kind, on one src, in one launch."""
        # Tilings could differ in the products and sums that the compiler chooses to contract.
        may_contract = not self.problem.attr.batch_invariant
        text = f"#define SIBLINGS {siblings}\n" + "\n".join(self._pieces(tiling))
        return KernelSource("matmul", text, may_contract, tiling.shared_bytes)

    def gathers(self, tiling: Tiling) -> bool:
        """Whether the kernel follows `src_rows` itself. If not, src's rows are already in order."""
        return bool(self.problem.src_rows) and tiling.can_gather

    def _pieces(self, tiling: Tiling) -> Iterable[str]:
        own, (batch_functions, scale_operands, epilogue) = self.own_parts(tiling), self._generated
        constants = self._problem_constants | self._tiling_constants(tiling)
        partial = "int" if self.mainloop.src.is_integer else "float"
        final = "float" if self.mainloop.kind is MainloopKind.PROMOTED else partial
        return (
            f"// {tiling}",
            *(f"#define {name} {int(value)}" for name, value in constants.items()),
            f'#define HALF "{self.mainloop.src}"',
            nvrtc.DIALECT,
            f"typedef u64 index_t; typedef {partial} PartialAccum; typedef {final} Accum;",
            *map(kernel_source, ("types.h", "access.h")),
            cuh("gemm", "ptx"),
            own.instructions,
            self.arguments.slots.struct_declaration(Header._fields),
            batch_functions,
            self._windows,
            cuh("gemm", *["experts"] * bool(self.problem.offsets), "tile_scheduler", "stage"),
            own.pipeline,
            cuh("gemm", "accumulators", "epilogue_operands"),
            scale_operands,
            cuh("gemm", "scales", *self._mainloop_helpers(tiling)),
            own.mainloop,
            epilogue,
            cuh("gemm", "epilogue"),
            own.kernel,
        )

    def _mainloop_helpers(self, tiling: Tiling) -> list[str]:
        kind = self.mainloop.kind
        is_mixed = kind is MainloopKind.MIXED_INPUT
        widens = not is_mixed and (self.holds_weights(tiling) or self.mainloop.column_sums)
        helpers = {
            "load_weights": is_mixed or widens,
            "widen": widens,
            "dequantize": is_mixed,
            "staged_scales": is_mixed,
            "promotion": kind is MainloopKind.PROMOTED and not tiling.blockwise,
        }
        return [name for name, is_used in helpers.items() if is_used]

    @cached_property
    def _generated(self) -> tuple[str, str, str]:
        """The definitions that depend on the problem, and not on the tiling."""
        return (
            codegen.batch_functions(self.arguments),
            codegen.scale_operands(self.epilogue, self.arguments),
            codegen.EpiloguePrinter(self.epilogue, self.arguments).source(),
        )

    @cached_property
    def _windows(self) -> str:
        if not (unfolding := self.problem.unfolding):
            return ""
        return codegen.image_type(unfolding, self.arguments) + "\n" + cuh("gemm", "windows")

    @cached_property
    def _problem_constants(self) -> dict[str, int]:
        problem, mainloop, patterns = self.problem, self.mainloop, self.epilogue.patterns
        src_scales = problem.src.scales
        is_mixed = mainloop.kind is MainloopKind.MIXED_INPUT
        return (dequantization.constants(problem, mainloop.src) if is_mixed else {}) | {
            "USES_DOUBLE": True,
            "GROUPED": bool(problem.offsets),
            "UNFOLDS": bool(problem.unfolding),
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
            "BLOCKED_DST": bool(self.epilogue.blocked_axis),
            "VECTOR_WIDTH": self.epilogue.vector_width,
            "VECTOR_HEIGHT": self.epilogue.vector_height,
        }

    def _tiling_constants(self, tiling: Tiling) -> dict[str, int]:
        box = WeightsBox.of(tiling)
        return self.own_constants(tiling) | {
            "THREADS": self.threads(tiling),
            "BLOCKS_PER_SM": tiling.blocks_per_sm,
            "WARPGROUPS": tiling.warpgroups,
            "WARPGROUP_TILES": tiling.warpgroup_tiles,
            "WARPGROUP_SIZE": tiling.warps * WARP_SIZE,
            "WARPGROUP_M": tiling.warpgroup_m,
            "WARPGROUP_N": tiling.warpgroup_n,
            "M_SLICES": tiling.m_slices,
            "K_SLICES": tiling.k_slices,
            "MULTICAST": tiling.multicast,
            "SPLIT_K": tiling.split_k,
            "BLOCK_M": tiling.block_m,
            "SUBTILE_ROWS": self.epilogue.subtile_rows(tiling),
            "BLOCK_M_STEP": tiling.arch.block_m_step,
            "VARIABLE_M": tiling.variable_m,
            "WEIGHTS_IN_REGISTERS": self.holds_weights(tiling),
            "GATHERS": self.gathers(tiling),
            "MAY_SCALE_ACCUMULATORS": tiling.scales_accumulators,
            "SWIZZLE_ATOMS": tiling.swizzle_atoms,
            "WEIGHT_BOX_K": box.k,
            "WEIGHT_ROW_BYTES": box.width,
            "STAGES": tiling.stages,
            "GROUP_K": tiling.group_k,
            "SCALE_K_TILES": tiling.scale_k_tiles,
            "SCALE_BUFFER_BYTES": tiling.scale_buffer_bytes,
            "EPILOGUE_BUFFER_BYTES": tiling.epilogue_buffer_bytes,
            "SHARED_BYTES": tiling.shared_bytes,
        }
