"""Attention for a few rows, whose time is that of reading the keys and the values.

Vectors run along a head, as the tensors do, so keys and values are decoded in registers and never
copied. While it multiplies keys it prefetches their values, and then the next keys.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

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
from onedpy.backends.cpu.kernels.panels import WORD
from onedpy.backends.cpu.kernels.tensor import LANES
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import F32, I32, Code, Index, Value
from onedpy.jit.isa import Isa

KEYS = 64  # The keys in a block, whose scores share one update of the largest.
TILE_SIDE = 4  # A register tile has at most so many rows, and so many vectors in each.


def tallest_tile(isa: Isa) -> int:
    return min(TILE_SIDE, _accumulators(isa))


def _accumulators(isa: Isa) -> int:
    """The vectors that fill three quarters of the registers."""
    return isa.registers * isa.lanes * 3 // 4 // LANES


@dataclass(frozen=True)
class Decode:
    isa: Isa
    query: Source
    key: Source
    value: Source
    scoring: Scoring
    height: int  # The rows of a register tile.
    has_tails: bool  # Whether a head's size is not a multiple of LANES.

    @property
    def width(self) -> int:
        """The vectors in each row of a register tile: a power of two."""
        return min(TILE_SIDE, 1 << (_accumulators(self.isa) // self.height).bit_length() - 1)


def emit_decode(kernel: Decode) -> Code:
    return _Emitter(kernel).emit()


class _Emitter:
    def __init__(self, kernel: Decode) -> None:
        self.kernel = kernel
        self.code = code = Code(kernel.isa, ATTEND_PARAMETERS)
        base, self.batch, self.head, self.rows, self.start, self.end, self.records = code.arguments
        self.scratch, self.zeros = Scratch(base), code.constant(0, F32, LANES)
        self.query_bytes = rounded_up(code.field("D"), LANES) * WORD
        # For each row of a tile: the products with LANES keys, not yet summed across their lanes;
        # a block's scores, which become its weights; and the factor of what it has summed before.
        self.products = code.stack(kernel.height * LANES * VECTOR_BYTES)
        self.weights = code.stack(kernel.height * KEYS * WORD)
        self.factors = code.stack(kernel.height * WORD)

    def emit(self) -> Code:
        code, height = self.code, self.kernel.height
        for row in code.loop(0, (self.rows + (height - 1)) // height * height):
            self._begin(row)
        for start in code.loop(self.start, self.end, KEYS):
            count = code.min(self.end - start, KEYS)
            for top in code.loop(0, self.rows, height):
                for skip in code.loop(0, count, LANES):
                    self._multiply_keys(top, start + skip)
                    for row in code.loop(0, height):
                        scores = self._scores(top, row, start + skip)
                        self.weights.at((row * KEYS + skip) * WORD).store(scores)
                for row in code.loop(0, height):
                    self._weigh(top, row, count)
                whole = code.field("Dv") & -(self.kernel.width * LANES)
                for column in code.loop(0, whole, self.kernel.width * LANES):
                    self._add_values(top, start, count, column, self.kernel.width)
                for column in code.loop(whole, code.field("Dv"), LANES):
                    self._add_values(top, start, count, column, 1)
        return code

    def _begin(self, row: Value) -> None:
        code, record = self.code, self._record(row)
        place = self.scratch.place(self.batch, code.min(row, self.rows - 1))
        for d in code.loop(0, code.field("D"), LANES):
            values = self.kernel.query.load(code, [*place, d], code.field("D") - d)
            self._query(row, d).store(values)
        for at in code.loop(0, code.field("record_bytes"), VECTOR_BYTES):
            record.at(at).store(self.zeros)
        record.at(LARGEST).store(code.constant(NO_SCORE, F32))

    def _multiply_keys(self, top: Value, first: Value) -> None:
        code, kernel, width = self.code, self.kernel, self.kernel.width
        for skip in code.loop(0, code.min(self.end - first, LANES), width):
            places = [self._at(code.min(first + skip + i, self.end - 1)) for i in range(width)]
            tile = [self.zeros] * (kernel.height * width)
            for d in code.loop(0, code.field("D"), LANES, tile):
                queries = [self._query(top + row, d).load(FLOATS) for row in range(kernel.height)]
                for i, place in enumerate(places):
                    kernel.value.data.prefetch(code, [*place, d])
                    key = kernel.key.load(code, [*place, d], self._count("D", d))
                    for row, query in enumerate(queries):
                        at = row * width + i
                        tile[at] = code.multiply_add(query, key, tile[at])
            out = self.products.at(skip * VECTOR_BYTES)
            for at, products in enumerate(tile):
                out.at((at // width * LANES + at % width) * VECTOR_BYTES).store(products)

    def _scores(self, top: Value, row: Value, first: Value) -> Value:
        """A row's scores for LANES keys, with −∞ for those that it does not see."""
        code, scoring = self.code, self.kernel.scoring
        products = self.products.at(row * (LANES * VECTOR_BYTES))
        vectors = [products.at(i * VECTOR_BYTES).load(FLOATS) for i in range(LANES)]
        scores, row = scoring.score(_sums_of(vectors)), code.min(top + row, self.rows - 1)
        if scoring.mask:
            index = [*self.scratch.place(self.batch, row), first]
            scores += scoring.mask.load(code, index, self.end - first)
        keys = code.constants(range(LANES), I32) + first.to(I32)
        low, high = (self.scratch.entry(table, row).to(I32) for table in ("firsts", "ends"))
        return code.where((keys >= low) & (keys < high), scores, -math.inf)

    def _weigh(self, top: Value, row: Value, count: Value) -> None:
        """Turn a row's scores into weights, and bring its record to the new largest score."""
        code, exp = self.code, VectorMath(self.code).exp_of_negative
        record, weights = self._record(top + row), self.weights.at(row * (KEYS * WORD))
        before = record.at(LARGEST).load(F32)
        carry = [before.splat(LANES)]
        for at in code.loop(0, count * WORD, VECTOR_BYTES, carry):
            carry[0] = code.max(weights.at(at).load(FLOATS), carry[0])
        largest, carry[0] = carry[0].reduce(code.max), self.zeros
        for at in code.loop(0, count * WORD, VECTOR_BYTES, carry):
            weights.at(at).store(powers := exp(weights.at(at).load(FLOATS) - largest))
            carry[0] += powers
        factor, total = exp(before - largest), record.at(TOTAL)
        total.store(code.multiply_add(total.load(F32), factor, carry[0].reduce(Value.__add__)))
        record.at(LARGEST).store(largest)
        self.factors.at(row * WORD).store(factor)

    def _add_values(self, top: Value, start: Value, count: Value, left: Value, width: int) -> None:
        code, kernel, rows = self.code, self.kernel, range(self.kernel.height)
        columns = [left + i * LANES for i in range(width)]
        tile = [self.zeros] * (kernel.height * width)
        for skip in code.loop(0, count, carry=tile):
            weights = [self.weights.at((row * KEYS + skip) * WORD).load(F32) for row in rows]
            for i, column in enumerate(columns):
                kernel.key.data.prefetch(code, [*self._at(start + skip + KEYS), column])
                lanes = self._count("Dv", column) if width == 1 else LANES
                value = kernel.value.load(code, [*self._at(start + skip), column], lanes)
                for row, weight in enumerate(weights):
                    at = row * width + i
                    tile[at] = code.multiply_add(weight, value, tile[at])
        for row in rows:
            factor = self.factors.at(row * WORD).load(F32)
            for i, column in enumerate(columns):
                sums = self._record(top + row).at(VALUES + column * WORD)
                sums.store(code.multiply_add(sums.load(FLOATS), factor, tile[row * width + i]))

    def _at(self, key: Value) -> list[Index]:
        return [self.batch, self.head, key]

    def _count(self, size: str, start: Value) -> Index:
        return self.code.field(size) - start if self.kernel.has_tails else LANES

    def _query(self, row: Value, d: Value) -> Value:
        return self.scratch.buffer("query").at(row * self.query_bytes + d * WORD)

    def _record(self, row: Value) -> Value:
        return self.records.at(row * self.code.field("record_bytes"))


def _sums_of(vectors: list[Value]) -> Value:
    """The vector whose lane i is the sum of the lanes of `vectors[i]`."""
    while (half := len(vectors) // 2) > 0:
        low = [lane for lane in range(2 * LANES) if not lane & half]
        high = [lane + half for lane in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
    return vectors[0]
