"""The compiled matmul: which routines a problem needs, and how it is cut into tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onedpy.backends.cpu import reorder
from onedpy.backends.cpu.kernels import pieces, rows, weights
from onedpy.backends.cpu.kernels.gather import Contiguous, Gathering, emit_gather
from onedpy.backends.cpu.kernels.matmul import BUFFERS, Task, emit_task
from onedpy.backends.cpu.kernels.microkernel import TILE_ROWS, Microkernel, emit_microkernel
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD, packed_layout
from onedpy.backends.cpu.kernels.tensor import LANES, Fields
from onedpy.backends.cpu.steps import Compiled, Parallel, Recipe, useful_threads
from onedpy.execution.implementation import Step, require
from onedpy.jit.code import CACHE_LINE, F32, F64, I64
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Elementwise, Matmul
from onedpy.runtime import threads

BLOCK_ROWS = 144  # So many rows amortise the decoding of a block of weights.
GATHERED_BLOCK_ROWS = 528  # So many amortise gathering the block as well.
PACKED_SRC_BYTES = 4 << 20  # The limit for each thread, unless a single tile of rows needs more.
SLAB_BYTES = 256 << 10  # So many bytes of gathered weights stay in the L2 cache.
STRIPE_ROWS = 2 * GATHERED_BLOCK_ROWS  # The rows of sums that a stripe's panels may have together.
TASKS_PER_THREAD = 4
PRODUCTS_PER_THREAD = 1 << 20  # Fewer products take less time than a hand-over to a thread.
MEMORY_BOUND_ROWS = 16  # Fewer rows take about as long, since the weights must still be read.
LONGEST_SEGMENT = 1 << 15  # A sum of so many products of 255 × 255 still fits 32 bits.


class CompiledMatmul(Compiled[Matmul]):
    def layout(self, operand: Operand) -> MemoryDesc:
        return packed_layout(operand) if operand.name == "weights" else super().layout(operand)

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        """The matmul, with a reorder before or after it where one is needed.

        The kernel needs contiguous rows of src and dst, and no two tasks may write to one byte. It
        cannot compute dynamic scales, since their groups span panels.
        """
        before: list[Step] = []
        after: list[Step] = []
        if not (src := problem.src.data).has_plain_rows:
            copy = Operand.book(scratch, "src", MemoryDesc(src.dims, src.dtype))
            before = reorder.steps(self.isa, Elementwise(src=Quantized(src), dst=Quantized(copy)))
            problem = replace(problem, src=replace(problem.src, data=copy))
        if not problem.writes_rows:
            problem, rest = problem.through_rows(scratch)
            after = reorder.steps(self.isa, rest)
        return [*before, MatmulBuilder(self.isa, problem).step(scratch), *after]


def _groups_along_k(tensor: Quantized, axis: int) -> list[int]:
    parameters = filter(None, (tensor.scales, tensor.zero_points))
    return [operand.group(axis) for operand in parameters if operand.varies(axis)]


class MatmulBuilder:
    """Collects the routines of one matmul, and the numbers that they read."""

    def __init__(self, isa: Isa, problem: Matmul) -> None:
        self.isa, self.problem = isa, problem
        self.fields = Fields(N=problem.n, K=problem.k)
        self.fields |= {f"extent{d}": n for d, n in enumerate((*problem.batch, problem.m))}
        self.callees: dict[str, Recipe] = {}
        self.buffers = dict.fromkeys(BUFFERS, 0)
        self.groups = _groups_along_k(problem.src, -1) + _groups_along_k(problem.weights, -2)

        group = math.gcd(*self.groups)
        is_integer = all(tensor.dtype.is_integer for tensor in problem.inputs)
        self.scaling = None
        if is_integer and not problem.is_integer and not problem.src.zero_points and group >= LANES:
            parameters = problem.weights.zero_points, problem.weights.scales, problem.src.scales
            self.scaling = pieces.Scaling(*map(bool, parameters))
        elif is_integer and group % LANES:
            require(not problem.is_integer, f"zero points change within {LANES} elements of K")
            is_integer = False
        self.microkernel = Microkernel(isa, is_integer=False)
        if is_integer:
            self.microkernel = Microkernel.for_integers(isa, *(t.dtype for t in problem.inputs))
        self.block_length = self.microkernel.block_steps * self.microkernel.k_per_step

    def step(self, scratch: Scratchpad) -> Step:
        problem = self.problem
        decoder = self._add_decoder()
        records = self._add_row_records(decoder) if self.scaling else None
        folding = self._add_fold(decoder)
        has_row_of_ones = bool(folding and folding.src_zero_points)
        dequantization = () if self.microkernel.is_integer else epilogue.dequantization(problem.src)
        packing = rows.SrcPacking(
            self.microkernel,
            self.fields.tensor(problem.src.data),
            self.fields.stages(dequantization),
            decoder.steps if self.microkernel.is_integer else 1,
            bool(folding and folding.has_row_sums),
            has_row_of_ones,
            records,
        )
        self.callees["pack"] = rows.emit_pack, packing
        self._add_epilogue(folding)
        is_packed = problem.weights.desc == packed_layout(problem.weights.data)
        widest = 1 if is_packed else self._add_gather()
        task = Task(
            decoder,
            self.fields.tensor(problem.weights.data) if is_packed else None,
            self.fields.optional(problem.offsets),
            has_row_of_ones,
            folding is not None,
            self.scaling is not None,
        )
        tasks, thread_count = self._partition(packing, folding is not None, widest)
        memory = scratch.book("threads", thread_count * self._lay_out_buffers())
        return Parallel((emit_task, task), tasks, thread_count, self.fields, self.callees, memory)

    def _add_decoder(self) -> weights.Decoder:
        stored = self.problem.weights
        decoder = weights.Decoder(self.microkernel, stored.dtype)
        if not self.microkernel.is_integer and not stored.is_bare:
            group = math.gcd(*_groups_along_k(stored, -2)) or pieces.LONGEST
            self._add_stage(pieces.Pieces(group, is_integer=False))
            decoder = replace(
                decoder,
                has_zero_points=bool(stored.zero_points),
                has_scales=bool(stored.scales),
                is_ragged=group % decoder.steps != 0,
            )
        self.callees["microkernel"] = emit_microkernel, self.microkernel, self.scaling
        self.callees["gemv"] = weights.emit_gemv, decoder, self.scaling
        if not decoder.is_identity:
            self.callees["expand"] = weights.emit_expand, decoder
            self.buffers["expanded"] = self.microkernel.block_steps * PANEL_BYTES
        return decoder

    def _add_row_records(self, decoder: weights.Decoder) -> rows.RowRecords:
        cuts = pieces.Pieces(math.gcd(*self.groups), is_integer=True)
        self._add_stage(cuts)
        return rows.RowRecords(cuts, self.fields.optional(self.problem.src.scales), decoder.shift)

    def _add_stage(self, cuts: pieces.Pieces) -> None:
        stored, k_per_step = self.problem.weights, self.microkernel.k_per_step
        parameters = map(self.fields.optional, (stored.zero_points, stored.scales))
        self.callees["stage"] = pieces.emit_stage, self.isa, cuts, k_per_step, *parameters
        self.buffers["pieces"] = CACHE_LINE + cuts.most(self.block_length) * pieces.PIECE_BYTES

    def _add_gather(self) -> int:
        """Shape the slab, and return the most panels that it may have."""
        data = self.problem.weights.data
        gathering = Gathering.of(self.isa, self.fields, data)
        self.callees["gather"] = emit_gather, gathering
        block_bytes = data.dtype.nbytes(self.block_length * PANEL)
        blocks, panels = 1, min(SLAB_BYTES // block_bytes, ceil_div(self.problem.n, PANEL))
        if gathering.contiguous is Contiguous.COLUMNS:
            blocks = min(SLAB_BYTES // block_bytes, ceil_div(self.problem.k, self.block_length))
            panels = 1
        self.fields["slab_length"] = blocks * self.block_length
        self.fields["gathered_pitch"] = blocks * block_bytes
        self.buffers["gathered"] = panels * blocks * block_bytes
        return panels

    def _add_fold(self, decoder: weights.Decoder) -> rows.Folding | None:
        problem = self.problem
        if not self.microkernel.is_integer or self.scaling:
            self.fields["segment"] = round_up(problem.k, self.block_length)
            return None
        self.fields["segment"] = (
            math.gcd(self.block_length, *self.groups) if self.groups else LONGEST_SEGMENT
        )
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

    def _add_epilogue(self, folding: rows.Folding | None) -> None:
        source = F32 if self.scaling else folding.total if folding else self.microkernel.element
        element = source
        if self.problem.arithmetic is not Arithmetic.INTEGER:
            element = F32
        elif self.problem.dst.zero_points and source != F64:
            element = I64
        kernel = rows.EpilogueKernel(
            self.isa,
            source,
            rows.TOTALS_PITCH if folding else PANEL_BYTES,
            element,
            self.fields.stages(self.problem.epilogue),
            self.fields.tensor(self.problem.dst.data),
        )
        self.callees["epilogue"] = rows.emit_epilogue, kernel

    def _partition(self, packing: rows.SrcPacking, folds: bool, widest: int) -> tuple[int, int]:
        """Choose the blocks of rows and the stripes, and size their buffers.

        Returns the tasks and threads.
        """
        problem, extra = self.problem, int(packing.has_row_of_ones)
        all_rows = run_rows = problem.m
        if not problem.offsets:
            all_rows *= math.prod(problem.batch)
            for axis in reversed(range(len(problem.batch))):
                if any(operand.varies(axis) for operand in problem.weights.operands):
                    break
                run_rows *= problem.batch[axis]
        products = max(all_rows, MEMORY_BOUND_ROWS) * round_up(problem.n, PANEL) * problem.k
        thread_count = useful_threads(products, PRODUCTS_PER_THREAD)

        plane = round_up(problem.k, self.block_length) * WORD // self.microkernel.k_per_step
        row_bytes = plane * (packing.records.pieces.planes if packing.records else 1)
        fitting = max(PACKED_SRC_BYTES // row_bytes // TILE_ROWS, 1) * TILE_ROWS
        most = min(fitting, GATHERED_BLOCK_ROWS if "gather" in self.callees else BLOCK_ROWS)
        runs, panels = all_rows // run_rows, ceil_div(problem.n, PANEL)
        wanted = TASKS_PER_THREAD * min(thread_count, threads.get_num_threads())
        blocks = max(ceil_div(run_rows, most - extra), ceil_div(wanted, runs * panels))
        block_rows = min(round_up(ceil_div(run_rows, blocks) + extra, TILE_ROWS) - extra, run_rows)
        run_blocks = blocks = ceil_div(run_rows, block_rows)
        if problem.offsets:  # Each expert that has rows may add a partial block.
            blocks += min(problem.batch[0], run_rows)
        # Each thread gets as many stripes as the others, and they are as wide as they can be.
        active = wanted // TASKS_PER_THREAD
        width = min(widest, STRIPE_ROWS // (block_rows + extra))
        width = ceil_div(panels, round_up(ceil_div(panels, width), ceil_div(active, runs * blocks)))
        stripes = ceil_div(panels, width)
        self.fields.update(
            stripes=stripes,
            stripe_columns=width * PANEL,
            plane_bytes=(block_rows + extra) * plane,
            block_rows=block_rows,
            run_rows=run_rows,
            run_blocks=run_blocks,
            row_capacity=block_rows + extra,
        )

        # Scratch must not shrink as M grows, and `block_rows` may, so book for this bound on it.
        booked = min(all_rows + extra, most)
        sum_rows = min(booked * widest, STRIPE_ROWS)
        row_sums = ceil_div(problem.k, self.fields["segment"]) * WORD * packing.has_row_sums
        if packing.records:
            row_sums = packing.records.pieces.most(problem.k) * pieces.ROW_BYTES
        self.buffers.update(
            row_range=16,
            src=booked * row_bytes,
            row_sums=booked * row_sums,
            sums=sum_rows * PANEL_BYTES,
            totals=sum_rows * rows.TOTALS_PITCH * folds,
        )
        return runs * blocks * stripes, thread_count

    def _lay_out_buffers(self) -> int:
        """Place the buffers, and return one thread's bytes.

        They include a spare cache line, since a scratchpad may be misaligned.
        """
        size = 0
        for name, length in self.buffers.items():
            self.fields[f"{name}_at"] = size
            size += round_up(length, CACHE_LINE)
        self.fields["thread_bytes"] = size + CACHE_LINE
        return size + CACHE_LINE
