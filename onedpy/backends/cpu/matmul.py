"""The compiled matmul: which routines a problem needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onedpy.backends.cpu import reorder
from onedpy.backends.cpu.kernels import in_place, pieces, rows, weights
from onedpy.backends.cpu.kernels.gather import Gathering, emit_gather
from onedpy.backends.cpu.kernels.matmul import Folds, Task, emit_task
from onedpy.backends.cpu.kernels.microkernel import Microkernel, emit_microkernel
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, packed_layout
from onedpy.backends.cpu.kernels.tensor import LANES, Fields
from onedpy.backends.cpu.matmul_tasks import TaskGrid
from onedpy.backends.cpu.steps import Compiled, P, Parallel, Recipe
from onedpy.execution.implementation import Step, require
from onedpy.jit.code import F32
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise, Matmul

SCALED_SUM_GROUP = 32  # In such groups, it is faster to scale the sum than each float weight.
TRANSPOSED_K = 128  # With a shorter K, transposing dst back costs more than the product saves.
LONGEST_SEGMENT = 1 << 15  # A sum of so many products of 255 × 255 still fits 32 bits.


class CompiledMatmul(Compiled[Matmul]):
    def layout(self, operand: Operand) -> MemoryDesc:
        return packed_layout(operand) if operand.name == "weights" else super().layout(operand)

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        if not self._is_better_transposed():
            return self.with_reorders(MatmulBuilder, problem, scratch)
        steps = self.with_reorders(MatmulBuilder, problem.transposed(), scratch)
        if problem.attr.scratchpad == "user":
            # A user's scratchpad must also serve a smaller M, which is not transposed.
            untransposed = Scratchpad()
            self.with_reorders(MatmulBuilder, problem, untransposed)
            scratch.book("spare", max(untransposed.size - scratch.size, 0))
        return steps

    def with_reorders(
        self, builder: type[MatmulBuilder], problem: Matmul, scratch: Scratchpad
    ) -> Sequence[Step]:
        """The matmul, with a reorder before or after it where one is needed."""
        before, problem, after = with_plain_rows(self.isa, problem, scratch)
        return [*before, builder(self.isa, problem).step(scratch), *after]

    def _is_better_transposed(self) -> bool:
        """Whether it is a matrix times a few vectors, for which src should stream as weights do."""
        problem = self.declared
        if problem.offsets or problem.attr.batch_invariant or problem.dst.desc.is_runtime:
            return False
        most_vectors = weights.GEMV_ROWS if problem.k >= TRANSPOSED_K else 1
        return problem.n <= most_vectors and problem.m >= PANEL


def with_plain_rows(isa: Isa, problem: P, scratch: Scratchpad) -> tuple[list[Step], P, list[Step]]:
    """The problem that the kernel runs, between the reorders that make it so.

    The kernel needs contiguous rows of src and dst, and no two tasks may write to one byte. It
    cannot compute dynamic scales, since their groups span panels.
    """
    before: list[Step] = []
    after: list[Step] = []
    if not (src := problem.src.data).has_plain_rows:
        copy = Operand.book(scratch, "src", MemoryDesc(src.dims, src.dtype))
        before = reorder.steps(isa, Elementwise(src=Quantized(src), dst=Quantized(copy)))
        problem = replace(problem, src=replace(problem.src, data=copy))
    if not problem.writes_rows:
        problem, rest = problem.through_rows(scratch)
        after = reorder.steps(isa, rest)
    return before, problem, after


def _groups_along_k(tensor: Quantized, axis: int) -> list[int]:
    parameters = filter(None, (tensor.scales, tensor.zero_points))
    return [operand.group(axis) for operand in parameters if operand.varies(axis)]


def common_group(problem: Matmul) -> int:
    """The length of K within which no scale or zero point changes, or 0 if none ever does."""
    return math.gcd(*_groups_along_k(problem.src, -1), *_groups_along_k(problem.weights, -2))


class MatmulBuilder:
    """Collects the routines of one matmul, and the numbers that they read."""

    grid_class = TaskGrid

    def __init__(self, isa: Isa, problem: Matmul) -> None:
        self.isa, self.problem = isa, problem
        self.fields = Fields(N=problem.n, K=problem.k)
        self.fields |= {f"extent{d}": n for d, n in enumerate((*problem.batch, problem.m))}
        self.callees: dict[str, Recipe] = {}
        self.group = common_group(problem)
        self.cuts: pieces.Pieces | None = None
        self.scaling: pieces.Scaling | None = None
        self.decoder = self._integer_decoder() or self._float_decoder()
        self.microkernel = self.decoder.microkernel

    def _integer_decoder(self) -> weights.Decoder | None:
        """Choose how integers are multiplied and scaled, unless floats must stand in for them."""
        problem, (src, stored) = self.problem, self.problem.inputs
        if not (src.dtype.is_integer and stored.dtype.is_integer):
            return None
        if not problem.is_integer and not src.zero_points and self.group >= LANES:
            self.cuts = pieces.Pieces(self.group, is_integer=True)
            self.scaling = pieces.Scaling(
                has_zero_points=bool(stored.zero_points),
                has_scales=bool(stored.scales),
                has_src_scales=bool(src.scales),
            )
        elif self.group % LANES:
            require(not problem.is_integer, f"zero points change within {LANES} elements of K")
            return None
        return weights.Decoder(self._microkernel(is_integer=True), stored.dtype)

    def _float_decoder(self) -> weights.Decoder:
        stored = self.problem.weights
        decoder = weights.Decoder(self._microkernel(is_integer=False), stored.dtype)
        if stored.is_bare:
            return decoder
        group = math.gcd(*_groups_along_k(stored, -2)) or pieces.LONGEST
        self.cuts = pieces.Pieces(group, is_integer=False)
        if stored.scales and group % SCALED_SUM_GROUP == 0:
            self.scaling = pieces.Scaling(has_scales=True)
        return replace(
            decoder,
            has_zero_points=bool(stored.zero_points),
            has_scales=bool(stored.scales) and not self.scaling,
            is_ragged=group % decoder.steps != 0,
        )

    def _microkernel(self, *, is_integer: bool) -> Microkernel:
        if not is_integer:
            return Microkernel(self.isa, is_integer=False)
        return Microkernel.for_integers(self.isa, *(t.dtype for t in self.problem.inputs))

    def step(self, scratch: Scratchpad) -> Step:
        problem, data = self.problem, self.problem.weights.data
        self._add_kernels()
        self._add_stage()
        folding = self._add_fold()
        packing = self._add_pack(folding)
        self._add_epilogue(folding)
        gathering = None
        if data.desc != packed_layout(data):
            gathering = Gathering.of(self.isa, self.fields, data)
            self.callees["gather"] = emit_gather, gathering
        task = Task(
            self.decoder,
            None if gathering else self.fields.tensor(data),
            self.fields.optional(problem.offsets),
            has_row_of_ones=packing.has_row_of_ones,
            folds=self._folds() if folding else Folds.NEVER,
            scales_sums=self.scaling is not None,
            in_place_rows=self._add_in_place() if gathering else 0,
        )
        contiguous = gathering.contiguous if gathering else None
        grid = self.grid_class(problem, task, packing, contiguous, self.fields)
        memory = scratch.book("threads", grid.threads * grid.lay_out_buffers(self.cuts))
        recipe = self._recipe(task)
        return Parallel(recipe, grid.tasks, grid.threads, self.fields, self.callees, memory)

    def _folds(self) -> Folds:
        has_segments = self.group or self.problem.k > LONGEST_SEGMENT
        return Folds.BY_SEGMENT if has_segments else Folds.AT_THE_END

    def _recipe(self, task: Task) -> Recipe:
        return emit_task, task

    def _add_kernels(self) -> None:
        self.callees["microkernel"] = emit_microkernel, self.microkernel, self.scaling
        self.callees["gemv"] = weights.emit_gemv, self.decoder, self.scaling
        if not self.decoder.is_identity:
            self.callees["expand"] = weights.emit_expand, self.decoder

    def _add_stage(self) -> None:
        stored, k_per_step = self.problem.weights, self.microkernel.k_per_step
        if self.cuts:
            zeros, scales = map(self.fields.optional, (stored.zero_points, stored.scales))
            self.callees["stage"] = (
                pieces.emit_stage,
                self.isa,
                self.cuts,
                k_per_step,
                zeros,
                scales,
            )

    def _add_pack(self, folding: rows.Folding | None) -> rows.SrcPacking:
        src, is_integer, records = self.problem.src, self.microkernel.is_integer, None
        if is_integer and self.cuts:
            scales = self.fields.optional(src.scales)
            records = rows.RowRecords(self.cuts, scales, self.decoder.shift)
        packing = rows.SrcPacking(
            self.microkernel,
            self.fields.tensor(src.data),
            self.fields.stages(() if is_integer else epilogue.dequantization(src)),
            steps_per_word=self.decoder.steps if is_integer else 1,
            has_row_sums=bool(folding and folding.has_row_sums),
            has_row_of_ones=bool(folding and folding.src_zero_points),
            records=records,
        )
        self.callees["pack"] = rows.emit_pack, packing
        return packing

    def _add_in_place(self) -> int:
        """Add the kernel for unpacked weights and few rows, if any, and return its most rows."""
        stored, microkernel = self.problem.weights, self.microkernel
        if microkernel.is_integer or not stored.is_bare or stored.dtype.bits < 8:
            return 0
        has_plain_columns = stored.data.varies(-2) and stored.data.mT.has_plain_rows
        if has_plain_columns and not self.problem.attr.batch_invariant:
            columns = self.fields.tensor(stored.data, along=-2)
            self.callees["in_place"] = in_place.emit_by_columns, microkernel, columns
            return in_place.BY_COLUMNS_HEIGHT
        if stored.data.has_plain_rows:
            by_rows = in_place.emit_by_rows, microkernel, self.fields.tensor(stored.data)
            self.callees["in_place"] = by_rows
            return in_place.BY_ROWS_HEIGHT
        return 0

    def _add_fold(self) -> rows.Folding | None:
        problem, decoder, block = self.problem, self.decoder, self.microkernel.block_length
        if not self.microkernel.is_integer or self.scaling:
            self.fields["segment"] = round_up(problem.k, block)
            return None
        self.fields["segment"] = math.gcd(block, self.group) if self.group else LONGEST_SEGMENT
        zero_points = [tensor.zero_points.dtype for tensor in problem.inputs if tensor.zero_points]
        if problem.is_integer:
            is_wide = bool(zero_points) or problem.k > LONGEST_SEGMENT
        else:
            is_wide = DataType.s32 in zero_points
        if problem.is_integer and not is_wide and not decoder.shift:
            return None
        folding = rows.Folding(
            self.isa,
            problem.dst.desc.rank,
            self.fields.optional(problem.src.zero_points),
            self.fields.optional(problem.src.scales),
            self.fields.optional(problem.weights.zero_points),
            self.fields.optional(problem.weights.scales),
            decoder.shift,
            is_wide,
        )
        self.callees["fold"] = rows.emit_fold, folding
        return folding

    def _add_epilogue(self, folding: rows.Folding | None) -> rows.EpilogueKernel:
        source = F32 if self.scaling else folding.total if folding else self.microkernel.element
        kernel = rows.EpilogueKernel(
            self.isa,
            source,
            rows.TOTALS_PITCH if folding else PANEL_BYTES,
            rows.epilogue_element(source, self.problem.dst, self.problem.arithmetic),
            self.fields.stages(self.problem.epilogue),
            self.fields.tensor(self.problem.dst.data),
        )
        self.callees["epilogue"] = rows.emit_epilogue, kernel
        return kernel
