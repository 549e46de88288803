"""The matmul on Intel's AMX tiles: which problems take them, and the routines that differ."""

from __future__ import annotations

from collections.abc import Sequence

from onedpy.backends.cpu.amx_tasks import FewRowsGrid, TileGrid
from onedpy.backends.cpu.kernels import in_place, rows
from onedpy.backends.cpu.kernels.amx import subnormals
from onedpy.backends.cpu.kernels.amx.epilogue import emit_epilogue
from onedpy.backends.cpu.kernels.amx.microkernel import TileMicrokernel, emit_microkernel
from onedpy.backends.cpu.kernels.amx.pack import emit_pack
from onedpy.backends.cpu.kernels.amx.task import emit_task
from onedpy.backends.cpu.kernels.matmul import Task
from onedpy.backends.cpu.kernels.panels import packed_layout
from onedpy.backends.cpu.kernels.weights import GEMV_ROWS
from onedpy.backends.cpu.matmul import CompiledMatmul, MatmulBuilder, common_group
from onedpy.backends.cpu.matmul_tasks import rows_and_run
from onedpy.backends.cpu.steps import Recipe
from onedpy.execution.implementation import Standby, Step, require
from onedpy.jit import amx
from onedpy.jit.isa import AVX512
from onedpy.memory.layout import RUNTIME, round_up
from onedpy.memory.scratchpad import ALIGNMENT, Scratchpad
from onedpy.primitives.problem import Matmul
from onedpy.runtime.device import Device
from onedpy.symbolic import largest


class AmxMatmul(CompiledMatmul):
    name = "amx"
    isa = AVX512  # The routines around the microkernel are those of this instruction set.

    def __init__(self, device: Device, problem: Matmul) -> None:
        super().__init__(device, problem)
        src, weights = problem.inputs
        require(amx.is_present(), "this processor does not have its instructions")
        require(amx.multiplies(src.dtype, weights.dtype), "tiles multiply 8-bit integers, or bf16")
        if src.dtype.is_integer:
            length = TileMicrokernel.of(src.dtype, weights.dtype).tile_length
            is_whole = common_group(problem) % length == 0
            require(is_whole, f"scales or zero points change within {length} elements of K")
        else:
            require(src.is_bare and weights.is_bare, "bf16 would be rounded as it is dequantised")
        require(
            problem.n == RUNTIME or problem.n > GEMV_ROWS, "vectors are faster for so few columns"
        )
        self.is_runtime = problem.is_runtime
        require(amx.is_permitted(), "the operating system does not permit the use of tiles")

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        suits_tiles = _suits_tiles(problem)
        require(suits_tiles or self.is_runtime, "vectors are faster for so few rows")
        builders = TileBuilder, FewRowsBuilder
        chosen, other = builders if suits_tiles else reversed(builders)
        start = round_up(scratch.size, ALIGNMENT)
        steps = self.with_reorders(chosen, problem, scratch)
        if not self.is_runtime and problem.attr.scratchpad != "user":
            return steps
        # Another M may take the other kernels. It must find room enough, and compile nothing.
        others = self.with_reorders(other, problem, spare := Scratchpad())
        scratch.book("spare", largest(start + spare.size - scratch.size, 0), alignment=1)
        return [*steps, *map(Standby, others)] if self.is_runtime else steps


def _suits_tiles(problem: Matmul) -> bool:
    """Tiles add in another order than vectors, so with `batch_invariant` M must not decide."""
    if problem.attr.batch_invariant:
        return True
    weights = problem.weights.data
    is_plain_float = not weights.dtype.is_integer and weights.desc != packed_layout(weights)
    few = in_place.BY_ROWS_HEIGHT if is_plain_float and weights.has_plain_rows else GEMV_ROWS
    return rows_and_run(problem)[1] > few


class FewRowsBuilder(MatmulBuilder):
    grid_class = FewRowsGrid


class TileBuilder(MatmulBuilder):
    grid_class = TileGrid
    microkernel: TileMicrokernel

    def _microkernel(self, *, is_integer: bool) -> TileMicrokernel:
        return TileMicrokernel.of(self.problem.src.dtype, self.problem.weights.dtype)

    def _recipe(self, task: Task) -> Recipe:
        src, dst = (self.fields.tensor(t.data) for t in (self.problem.src, self.problem.dst))
        return emit_task, task, self.microkernel, src, dst

    def _add_kernels(self) -> None:
        self.callees["microkernel"] = emit_microkernel, self.microkernel, self.scaling
        if not self.microkernel.is_integer:
            self.callees["recompute"] = subnormals.emit_recompute, self.microkernel

    def _add_pack(self, folding: rows.Folding | None) -> rows.SrcPacking:
        packing = super()._add_pack(folding)
        self.callees["pack"] = emit_pack, self.microkernel, packing
        return packing

    def _add_epilogue(self, folding: rows.Folding | None) -> rows.EpilogueKernel:
        kernel = super()._add_epilogue(folding)
        self.callees["ragged_epilogue"] = self.callees["epilogue"]
        self.callees["epilogue"] = emit_epilogue, kernel
        return kernel

    def _add_in_place(self) -> int:
        return 0
