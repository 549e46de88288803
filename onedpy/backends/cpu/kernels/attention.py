"""Attention's task: a block of rows over a range of keys, from the query to dst.

The *rows* of a head of key and value are the queries of all the heads that share it, query by
query, so one read of a key serves them all. A kernel leaves a *record* for each row: its largest
score, the sum of its weights relative to that, and the weighted sum of its values. If the keys are
split among tasks, a second step merges their records.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.panels import WORD
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor, apply, tail_mask, unravel
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    POINTER,
    TASK_PARAMETERS,
    Code,
    Index,
    Value,
    vector,
)
from onedpy.jit.isa import Isa
from onedpy.memory.dtypes import DataType
from onedpy.primitives.epilogue import Stage
from onedpy.primitives.heads import Attention

FLOATS = vector(F32, LANES)
VECTOR_BYTES = LANES * WORD
LARGEST, TOTAL, VALUES = 0, WORD, VECTOR_BYTES  # These are the byte offsets within a record.
# The largest score starts from this and not from −∞, which would leave NaN when it is subtracted.
NO_SCORE = -DataType.f32.max
SPLIT_KEYS = 128  # A range of keys is split at multiples of this.
# These buffers have an s32 for each of a task's rows: its head and query, the first key that it
# sees, and the end of those keys. The last row is repeated up to a multiple of LANES.
ROW_TABLES = ("heads", "queries", "firsts", "ends")
ATTEND_PARAMETERS = (POINTER, I64, I64, I64, I64, I64, POINTER)
"""A kernel takes (scratch, batch, head of the keys, rows, first key, end of the keys, records)."""


@dataclass(frozen=True)
class Source:
    """The query, the key or the value."""

    data: Tensor
    dequantization: tuple[Stage, ...]

    def load(self, code: Code, index: list[Index], count: Index = LANES) -> Value:
        """The real values from `index` on, with zeros from lane `count` on."""

        def lanes(count: Index) -> Value:
            return apply(self.dequantization, self.data.load(code, index, count), index, count)

        if isinstance(count, int):
            return lanes(count)
        return code.branch(
            count >= LANES,
            lambda: lanes(LANES),
            lambda: code.where(tail_mask(code, count), lanes(count), 0.0),
        )


@dataclass(frozen=True)
class Scoring:
    """How products become scores. `Fields.without_sizes` has made fields of the numbers."""

    scale: float
    softcap: float | None
    mask: Tensor | None
    is_mask_per_row: bool  # Whether it varies with the head or the query.

    def score(self, product: Value) -> Value:
        problem: Any = self
        score: Value = Attention.score(problem, VectorMath(product.code), product)
        return score


class Scratch(NamedTuple):
    """A thread's buffers."""

    base: Value

    def buffer(self, name: str) -> Value:
        return self.base.at(self.base.code.field(f"{name}_at"))

    def entry(self, table: str, row: Index) -> Value:
        return self.buffer(table).at(row * WORD).load(I32).to(I64)

    def place(self, batch: Value, row: Index) -> list[Index]:
        """The first three coordinates of a row in the query, the mask and dst."""
        return [batch, self.entry("heads", row), self.entry("queries", row)]


def rounded_up(number: Value, multiple: int) -> Value:
    return (number + (multiple - 1)) & -multiple


def emit_task(isa: Isa, key_lengths: Tensor | None, attends: bool, finishes: bool) -> Code:
    """Emit the routine that the pool runs. If keys are split, one attends and another finishes."""
    code = Code(isa, TASK_PARAMETERS)
    number, thread, _ = code.arguments
    field, call = code.field, code.call_routine
    base = field("scratch", POINTER)
    base = base.at(-base.number % CACHE_LINE)
    scratch = Scratch(base.at(thread * field("thread_bytes")))
    number = number if attends else number * field("splits")
    batch, head, block, split = unravel(number, [0, *map(field, ("Hkv", "blocks", "splits"))])
    # Later queries see more keys. Their tasks go first, so that short ones even the threads out.
    first_row = (field("blocks") - 1 - block) * field("block_rows")
    rows = code.min(field("rows") - first_row, field("block_rows"))

    length = field("Sk")
    if key_lengths:
        length = code.clamp(key_lengths.load_one(code, [batch, 0, 0, 0], I32).to(I64), 0, length)
    shift = (length - field("Sq")) * field("is_bottom_right")
    for row in code.loop(0, rounded_up(rows, LANES)):
        query, member = unravel(first_row + code.min(row, rows - 1), [0, field("group")])
        seen = (code.clamp(query + shift + field(n), 0, length) for n in ("behind", "ahead"))
        entries = head * field("group") + member, query, *seen
        for table, entry in zip(ROW_TABLES, entries, strict=True):
            scratch.buffer(table).at(row * WORD).store(entry.to(I32))

    start, end = scratch.entry("firsts", 0) & -LANES, scratch.entry("ends", rows - 1)
    records = scratch.buffer("records")
    if attends != finishes:
        records = base.at(field("parts_at") + number * field("part_bytes"))
        share = rounded_up((end - start + field("splits") - 1) // field("splits"), SPLIT_KEYS)
        start += split * share
        end = code.min(start + share, end)
    if attends:
        call("attend", scratch.base, batch, head, rows, start, end, records)
    if finishes:
        call("finish", scratch.base, batch, rows, records)
    return code


def emit_finish(isa: Isa, sinks: Tensor | None, stages: tuple[Stage, ...], dst: Tensor) -> Code:
    """Merge each row's records in order, divide by the sum of the weights, and store the row."""
    code = Code(isa, (POINTER, I64, I64, POINTER))
    base, batch, rows, records = code.arguments
    scratch, field, exp = Scratch(base), code.field, VectorMath(code).exp_of_negative
    parts = 0, field("splits") * field("part_bytes"), field("part_bytes")
    for row in code.loop(0, rows):
        record, place = records.at(row * field("record_bytes")), scratch.place(batch, row)
        largest = [sinks.load_one(code, [*place, 0]) if sinks else code.constant(NO_SCORE, F32)]
        sink = largest[0]
        for part in code.loop(*parts, largest):
            largest[0] = code.max(record.at(part + LARGEST).load(F32), largest[0])
        total = [exp(sink - largest[0]) if sinks else code.constant(0, F32)]
        for part in code.loop(*parts, total):
            # The part's weight takes the place of its largest score.
            slot = record.at(part + LARGEST)
            slot.store(weight := exp(slot.load(F32) - largest[0]))
            total[0] = code.multiply_add(weight, record.at(part + TOTAL).load(F32), total[0])
        factor = 1.0 / total[0]
        for column in code.loop(0, field("Dv"), LANES):
            sums = [code.constant(0, F32, LANES)]
            for part in code.loop(*parts, sums):
                values = record.at(part + VALUES + column * WORD).load(FLOATS)
                sums[0] = code.multiply_add(record.at(part + LARGEST).load(F32), values, sums[0])
            index, count = [*place, column], field("Dv") - column
            result = code.where((total[0] == 0.0).splat(LANES), 0.0, sums[0] * factor)
            result = apply(stages, result, index, count)
            dst.store_bits(code, index, count, formats.encode(result, dst.dtype))
    return code
