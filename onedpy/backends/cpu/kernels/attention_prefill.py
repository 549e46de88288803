"""Attention for many rows, whose time is that of two matmuls on the matmul's own microkernel.

Everything is computed transposed, with a row in each lane of a panel: scores = key × queryᵀ, and
sums += valueᵀ × weights. The softmax between them then never looks across lanes. Blocks of keys
start at multiples of KEYS, and one that a row does not see leaves its sums as they are, so a row's
bits depend on no other row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from onedpy.backends.cpu.kernels.attention import (
    ATTEND_PARAMETERS,
    FLOATS,
    LARGEST,
    NO_SCORE,
    TOTAL,
    VALUES,
    VECTOR_BYTES,
    Scoring,
    Scratch,
    Source,
    rounded_up,
)
from onedpy.backends.cpu.kernels.microkernel import UNROLL, Microkernel
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.tensor import LANES, moved, transpose
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import F32, I32, I64, POINTER, Code, Index, Value, vector
from onedpy.memory.layout import round_up

KEYS = 128  # The keys in a block: no more than the steps that the microkernel takes at once.
LINES_AHEAD = 16  # The prefetch distance of a copy.


def buffers(microkernel: Microkernel, rows: int, key_size: int, value_size: int) -> dict[str, int]:
    """The bytes that a thread needs for a task of so many rows."""
    rows, steps = round_up(rows, PANEL), microkernel.block_steps
    sizes = {"query": rows * round_up(key_size, LANES), "sums": rows * round_up(value_size, LANES)}
    sizes |= {
        "keys": KEYS * round_up(key_size, steps),
        "values": round_up(value_size, LANES) * steps,
    }
    sizes |= dict.fromkeys(("scores", "weights", "mask"), KEYS * PANEL)
    sizes |= dict.fromkeys(("largest", "totals"), rows)
    return {name: words * WORD for name, words in sizes.items()}


def emit_prefill(microkernel: Microkernel) -> Code:
    code = Code(microkernel.isa, ATTEND_PARAMETERS)
    base, batch, head, rows, start, end, records = code.arguments
    scratch, field, call = Scratch(base), code.field, code.call_routine
    keys, values, scores = map(scratch.buffer, ("keys", "values", "scores"))
    depth, width = (rounded_up(field(name), LANES) for name in ("D", "Dv"))
    chunk = microkernel.block_steps

    def multiply(src: Value, weights: Value, out: Value, *sizes: Index) -> None:
        unused = weights  # There is nothing to prefetch, and there are no pieces.
        call("microkernel", src, weights, out, *sizes, unused, 0, unused)

    def panels() -> Iterator[tuple[Value, Value, Value, Value]]:
        """Each panel's first row, its number of rows, its queries and its sums."""
        for top in code.loop(0, rows, PANEL):
            query = scratch.buffer("query").at(top * depth * WORD)
            sums = scratch.buffer("sums").at(top * width * WORD)
            yield top, code.min(rows - top, PANEL), query, sums

    def chunks() -> Iterator[tuple[Value, Value]]:
        for d in code.loop(0, depth, chunk):
            yield d, code.min(depth - d, chunk)

    for top, count, query, sums in panels():
        call("stage_query", base, batch, top, count, keys)
        for d, steps in chunks():
            _tile(microkernel, keys.at(d * PANEL_BYTES), query.at(d * PANEL_BYTES), steps, count)
        _fill(sums, width * PANEL, 0.0)
    _fill(scratch.buffer("largest"), rows, NO_SCORE)
    _fill(scratch.buffer("totals"), rows, 0.0)

    for block in code.loop(start & -KEYS, end, KEYS):
        low, high = code.max(block, start), code.min(block + KEYS, end)
        call("stage_keys", batch, head, low, high - low, keys)
        call("stage_values", batch, head, low, high - low, values)
        for top, count, query, sums in panels():
            first = code.max(scratch.entry("firsts", top) & -LANES, low)
            length = code.min(scratch.entry("ends", top + count - 1), high) - first
            with code.when(length > 0):
                for d, steps in chunks():
                    src = keys.at(((first - low) * chunk + d * KEYS) * WORD)
                    is_first = (d == 0).to(I64, signed=False)
                    multiply(src, query.at(d * PANEL_BYTES), scores, length, count, steps, is_first)
                call("weigh", base, batch, top, count, first, length, sums)
                steps, weights = rounded_up(length, UNROLL), scores
                _fill(scores.at(length * PANEL_BYTES), (steps - length) * PANEL, 0.0)
                if microkernel.tile_n < PANEL:
                    _tile(microkernel, scores, weights := scratch.buffer("weights"), steps, count)
                multiply(
                    values.at((first - low) * WORD), weights, sums, field("Dv"), count, steps, 0
                )

    pitch = field("record_bytes")
    for top, count, _, sums in panels():
        for row in code.loop(0, count, LANES):
            for column in code.loop(0, width, LANES):
                out = records.at((top + row) * pitch + VALUES + column * WORD)
                transpose(sums.at(column * PANEL_BYTES + row * WORD), PANEL_BYTES, out, pitch, I32)
    for row in code.loop(0, rows):
        for name, at in (("largest", LARGEST), ("totals", TOTAL)):
            records.at(row * pitch + at).store(scratch.buffer(name).at(row * WORD).load(F32))
    return code


def emit_weigh(microkernel: Microkernel, scoring: Scoring) -> Code:
    """Turn a panel's products into weights, and bring its sums to the new largest scores."""
    code = Code(microkernel.isa, (POINTER, I64, I64, I64, I64, I64, POINTER))
    base, batch, top, rows, first, length, sums = code.arguments
    scratch, mask, exp = Scratch(base), scoring.mask, VectorMath(code).exp_of_negative
    if mask and scoring.is_mask_per_row:
        _stage_rows(
            Source(mask, ()), scratch, batch, top, rows, first, length, scratch.buffer("mask")
        )

    def find_largest(row: Value, before: Value, hides: bool) -> Value:
        low, high = (
            scratch.buffer(table).at((top + row) * WORD).load(vector(I32, LANES))
            for table in ("firsts", "ends")
        )
        largest = [before]
        for key in code.loop(0, length, carry=largest):
            at = key * PANEL_BYTES + row * WORD
            place = scratch.buffer("scores").at(at)
            scores = scoring.score(place.load(FLOATS))
            if scoring.is_mask_per_row:
                scores += scratch.buffer("mask").at(at).load(FLOATS)
            elif mask:
                scores += mask.load_one(code, [batch, 0, 0, first + key])
            if hides:
                number = (first + key).to(I32)
                scores = code.where((low <= number) & (high > number), scores, -math.inf)
            place.store(scores)
            largest[0] = code.max(scores, largest[0])
        return largest[0]

    for row in code.loop(0, rows, LANES):
        largest, totals = (scratch.buffer(n).at((top + row) * WORD) for n in ("largest", "totals"))
        before = largest.load(FLOATS)
        sees_all = scratch.entry("firsts", top + row + (LANES - 1)) <= first
        sees_all &= scratch.entry("ends", top + row) >= first + length
        now = code.branch(sees_all, *(partial(find_largest, row, before, h) for h in (False, True)))
        largest.store(now)
        total = [code.constant(0, F32, LANES)]
        for key in code.loop(0, length, carry=total):
            place = scratch.buffer("scores").at(key * PANEL_BYTES + row * WORD)
            place.store(weights := exp(place.load(FLOATS) - now))
            total[0] += weights
        factor = exp(before - now)
        totals.store(code.multiply_add(totals.load(FLOATS), factor, total[0]))
        for column in code.loop(0, code.field("Dv")):
            place = sums.at(column * PANEL_BYTES + row * WORD)
            place.store(place.load(FLOATS) * factor)
    return code


def emit_stage_query(microkernel: Microkernel, query: Source) -> Code:
    code = Code(microkernel.isa, (POINTER, I64, I64, I64, POINTER))
    base, batch, top, rows, out = code.arguments
    _stage_rows(query, Scratch(base), batch, top, rows, code.index(0), code.field("D"), out)
    return code


def emit_stage(microkernel: Microkernel, source: Source, is_key: bool) -> Code:
    """Copy a block as the microkernel's src: keys as [chunk][key][D], or values as [Dv][key]."""
    code = Code(microkernel.isa, (I64, I64, I64, I64, POINTER))
    batch, head, first, count, out = code.arguments
    chunk, along = microkernel.block_steps, source.data.along
    across, extents = 5 - along, {2: count, 3: code.field("D" if is_key else "Dv")}

    def load(line: Value, at: Value) -> Value:
        index = moved(moved([batch, head, first, 0], across, line), along, at)
        ahead = moved(index, across, LINES_AHEAD) if along == 3 else moved(index, along, KEYS)
        source.data.prefetch(code, ahead)
        return source.load(code, index, extents[along] - at)

    def place(line: Value, at: Value) -> Value:
        return out.at(((at // chunk * KEYS + line) * chunk + at % chunk) * WORD)

    if (along == 3) != is_key:
        _copy_transposed(load, extents[across], extents[along], place, chunk * WORD)
        return code
    for line in code.loop(0, extents[across]):
        for at in code.loop(0, extents[along], LANES):
            place(line, at).store(load(line, at))
    return code


def _stage_rows(
    source: Source,
    scratch: Scratch,
    batch: Value,
    top: Value,
    rows: Value,
    first: Value,
    length: Value,
    out: Value,
) -> None:
    """Copy a part of each of a panel's rows, from the query or the mask, as [element][row]."""

    def load(row: Value, at: Value) -> Value:
        index = [*scratch.place(batch, top + row), first + at]
        source.data.prefetch(out.code, moved(index, 3, length))
        return source.load(out.code, index, length - at)

    def place(element: Value, row: Value) -> Value:
        return out.at(element * PANEL_BYTES + row * WORD)

    _copy_transposed(load, rows, length, place, PANEL_BYTES)


def _copy_transposed(
    load: Callable[[Value, Value], Value],
    lines: Value,
    length: Value,
    place: Callable[[Value, Value], Value],
    pitch: int,
) -> None:
    """Copy `load(line, at)` to `place(at, line)` in whole squares, which zeros fill up."""
    code = lines.code
    square, zeros = code.stack(LANES * VECTOR_BYTES), code.constant(0, F32, LANES)
    for top in code.loop(0, lines, LANES):
        count = code.min(lines - top, LANES)
        for line in code.loop(count, LANES):
            square.at(line * VECTOR_BYTES).store(zeros)
        for at in code.loop(0, length, LANES):
            for line in code.loop(0, count):
                square.at(line * VECTOR_BYTES).store(load(top + line, at))
            transpose(square, VECTOR_BYTES, place(at, top), pitch, I32)


def _tile(microkernel: Microkernel, panel: Value, out: Value, steps: Value, columns: Value) -> None:
    """Copy a panel into the layout of the microkernel's weights, [tile][step][column]."""
    code, width = panel.code, microkernel.tile_n
    for column in code.loop(0, columns, width):
        for step in code.loop(0, steps):
            line = panel.at(step * PANEL_BYTES + column * WORD).load(vector(F32, width))
            out.at((column * steps + step * width) * WORD).store(line)


def _fill(out: Value, count: Value, number: float) -> None:
    for at in out.code.loop(0, count * WORD, VECTOR_BYTES):
        out.at(at).store(out.code.constant(number, F32, LANES))
