"""The compiled attention: which kernel a problem needs, and how it is cut into tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from onedpy.backends.cpu import reference_rows, reorder
from onedpy.backends.cpu.kernels import attention_decode as decode
from onedpy.backends.cpu.kernels import attention_prefill as prefill
from onedpy.backends.cpu.kernels.attention import (
    ROW_TABLES,
    SPLIT_KEYS,
    VALUES,
    Scoring,
    Source,
    emit_finish,
    emit_task,
)
from onedpy.backends.cpu.kernels.microkernel import Microkernel, emit_microkernel
from onedpy.backends.cpu.kernels.panels import PANEL, WORD
from onedpy.backends.cpu.kernels.tensor import LANES, Access, Fields
from onedpy.backends.cpu.matmul_tasks import (
    MEMORY_BOUND_ROWS,
    PRODUCTS_PER_THREAD,
    TASKS_PER_THREAD,
)
from onedpy.backends.cpu.small import MAX_PRODUCTS, Small
from onedpy.backends.cpu.steps import Compiled, Parallel, Recipe, useful_threads
from onedpy.execution.implementation import Step, require
from onedpy.jit.code import CACHE_LINE
from onedpy.jit.isa import Isa
from onedpy.memory.layout import ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.heads import Attention
from onedpy.primitives.operand import Quantized
from onedpy.runtime.device import Device
from onedpy.symbolic import largest, smallest

DECODE_ROWS = 16  # More rows repay a copy of the keys and a transposition of the values.
BLOCK_ROWS = 256  # So many rows amortise those, if their queries and sums fit BLOCK_BYTES.
BLOCK_BYTES = 256 << 10
EVERY_KEY = 1 << 32  # No key is as far as this from a query's own.


class SmallAttention(Small):
    function = reference_rows.attention

    def __init__(self, device: Device, problem: Attention) -> None:
        require(not problem.attr.batch_invariant, "more queries would be summed in another order")
        super().__init__(device, problem)
        products = math.prod(problem.src.desc.dims) * problem.key.desc.dims[2]
        require(products <= MAX_PRODUCTS, "it is large enough to be compiled")


class CompiledAttention(Compiled[Attention]):
    def schedule(self, problem: Attention, scratch: Scratchpad) -> Sequence[Step]:
        if problem.writes_rows:
            return AttentionBuilder(self.isa, problem).steps(scratch)
        problem, rest = problem.through_rows(scratch)
        return [*self.schedule(problem, scratch), *reorder.steps(self.isa, rest)]


class AttentionBuilder:
    """Collects the routines of one attention, and the numbers that they read."""

    def __init__(self, isa: Isa, problem: Attention) -> None:
        self.isa, self.problem = isa, problem
        self.microkernel = Microkernel(isa, is_integer=False)
        self.batches, _, queries, self.key_size = problem.src.desc.dims
        _, self.heads, self.keys, self.value_size = problem.value.desc.dims
        self.fields = fields = Fields(Sq=queries, Sk=self.keys, D=self.key_size, Dv=self.value_size)
        fields.update(Hkv=self.heads, group=problem.group, rows=problem.rows)
        fields.update(
            is_bottom_right=int(problem.causal != "top_left"),
            behind=1 - (problem.window or EVERY_KEY),
            ahead=1 if problem.causal else EVERY_KEY,
        )

    def steps(self, scratch: Scratchpad) -> list[Step]:
        problem, fields = self.problem, self.fields
        elements = self.batches * self.heads * self.keys * (self.key_size + self.value_size)
        products = largest(problem.rows, MEMORY_BOUND_ROWS) * elements
        threads = useful_threads(products, PRODUCTS_PER_THREAD)
        wanted = TASKS_PER_THREAD * threads if threads > 1 else 1
        tasks, splits = self._partition(wanted)
        # Keys are split among fewer than twice the tasks that are wanted.
        memory = scratch.book("threads", self._lay_out_buffers(threads, 2 * (wanted - 1)))

        dst, stages = fields.tensor(problem.dst.data), fields.stages(problem.epilogue)
        finish = {"finish": (emit_finish, self.isa, fields.optional(problem.sinks), stages, dst)}
        lengths = fields.optional(problem.key_lengths)

        def step(callees: Mapping[str, Recipe], tasks: int, threads: int) -> Step:
            task = emit_task, self.isa, lengths, "attend" in callees, "finish" in callees
            return Parallel(task, tasks, threads, fields, callees, memory)

        if splits == 1:
            return [step(self._kernel() | finish, tasks, threads)]
        return [step(self._kernel(), tasks * splits, threads), step(finish, tasks, 1)]

    def _partition(self, wanted: int) -> tuple[int, int]:
        """Cut the rows into blocks. Returns their number, and how many ways their keys split."""
        rows, matrices = self.problem.rows, self.batches * self.heads
        fitting = BLOCK_BYTES // ((self.key_size + self.value_size) * WORD)
        panels = matrices * ceil_div(rows, PANEL)
        block_rows = smallest(panels // wanted * PANEL, fitting // PANEL * PANEL, BLOCK_ROWS)
        block_rows = largest(block_rows, PANEL)
        blocks, splits = ceil_div(rows, block_rows), 1
        if panels < wanted and not self.problem.attr.batch_invariant:
            splits = smallest(ceil_div(wanted, panels), ceil_div(self.keys, SPLIT_KEYS))
        self.fields.update(block_rows=block_rows, blocks=blocks, splits=splits)
        return matrices * blocks, splits

    def _kernel(self) -> dict[str, Recipe]:
        """The routine "attend", and those that it calls."""
        problem, fields, microkernel = self.problem, self.fields, self.microkernel
        query = self._source(problem.src, 3)
        key, value = (self._source(t, self._fastest_axis(t)) for t in (problem.key, problem.value))
        scale, softcap = fields.without_sizes((problem.scale, problem.softcap), -1, "score")
        is_per_row = bool(problem.mask and (problem.mask.varies(1) or problem.mask.varies(2)))
        scoring = Scoring(scale, softcap, fields.optional(problem.mask), is_per_row)

        is_along_heads = key.data.along == value.data.along == 3
        if is_along_heads and not problem.attr.batch_invariant and problem.rows <= DECODE_ROWS:
            height = int(
                ceil_div(problem.rows, ceil_div(problem.rows, decode.tallest_tile(self.isa)))
            )
            has_tails = bool(self.key_size % LANES or self.value_size % LANES)
            kernel = decode.Decode(self.isa, query, key, value, scoring, height, has_tails)
            return {"attend": (decode.emit_decode, kernel)}
        return {
            "attend": (prefill.emit_prefill, microkernel),
            "stage_query": (prefill.emit_stage_query, microkernel, query),
            "stage_keys": (prefill.emit_stage, microkernel, key, True),
            "stage_values": (prefill.emit_stage, microkernel, value, False),
            "weigh": (prefill.emit_weigh, microkernel, scoring),
            "microkernel": (emit_microkernel, microkernel),
        }

    def _fastest_axis(self, tensor: Quantized) -> int:
        """A key or a value is read along its heads, unless only its keys are contiguous."""
        accesses = tuple(self.fields.tensor(tensor.data, axis).access for axis in (2, 3))
        return 2 if accesses == (Access.CONTIGUOUS, Access.SCATTERED) else 3

    def _source(self, tensor: Quantized, along: int) -> Source:
        stages = self.fields.stages(epilogue.dequantization(tensor), along)
        return Source(self.fields.tensor(tensor.data, along), stages)

    def _lay_out_buffers(self, threads: int, parts: int) -> int:
        """Place each thread's buffers and then the records of split tasks, and return the bytes.

        They suit either kernel and any grouping of heads, so that a larger dim never needs less.
        """
        _, heads, queries, _ = self.problem.src.desc.dims
        rows = round_up(smallest(heads * queries, BLOCK_ROWS), LANES)
        record_bytes = VALUES + round_up(self.value_size, LANES) * WORD
        buffers = prefill.buffers(self.microkernel, rows, self.key_size, self.value_size)
        buffers |= dict.fromkeys(ROW_TABLES, rows * WORD)
        buffers["records"] = (rows + decode.TILE_SIDE) * record_bytes  # Tiles are written whole.
        part_bytes = (smallest(rows, PANEL) + decode.TILE_SIDE) * record_bytes
        size = 0
        for name, length in buffers.items():
            self.fields[f"{name}_at"] = size
            size += length
        self.fields.update(thread_bytes=size, parts_at=threads * size)
        self.fields.update(record_bytes=record_bytes, part_bytes=part_bytes)
        return CACHE_LINE + threads * size + parts * part_bytes  # A scratchpad may be misaligned.
