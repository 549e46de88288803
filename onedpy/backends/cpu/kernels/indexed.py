"""The kernels in which an index picks a row: gather, scatter and rotary embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onedpy.backends.cpu.kernels.formats import storage
from onedpy.backends.cpu.kernels.output import element_of, find_scales, finish, write
from onedpy.backends.cpu.kernels.tensor import LANES
from onedpy.backends.cpu.kernels.walk import Lengthwise, Line, Place
from onedpy.jit.code import F32, I64, Code, Index, Value
from onedpy.primitives.heads import Rotary
from onedpy.primitives.indexing import Gather, Scatter


def _picked(code: Code, indices: Any, index: Sequence[Index]) -> tuple[Value, Value]:
    """One of the indices, and whether it is a row of the table that it indexes."""
    row = indices.load_one(code, index, I64)
    return row, (row >= 0) & (row < code.field("table_rows"))


def gather_bits(block: Lengthwise, problem: Gather) -> None:
    code = block.code

    def copy(line: Line, row: Value | None) -> None:
        for at in line.places():
            if row is None:
                raw = code.constant(0, storage(problem.dst.dtype), LANES)
            else:
                raw = at.with_coordinate(line.along - 1, row).load_bits(problem.src.data)
            at.store_bits(problem.dst.data, raw)

    for line in block.lines():
        row, is_valid = _picked(code, problem.indices, [line.first.index[line.along - 1], 0])
        code.branch(is_valid, partial(copy, line, row), partial(copy, line, None))


def gather(block: Lengthwise, problem: Gather) -> None:
    code, element, rows = block.code, element_of(problem), block.walk.along - 1
    factors: Any = problem.factors

    def added(at: Place, total: Value, j: Value) -> Value:
        def with_row() -> Value:
            x = at.with_coordinate(rows, row).dequantize(problem.src, element)
            return total + (x * factors.load_one(code, choice) if factors else x)

        choice = at.index[rows], j
        row, is_valid = _picked(code, problem.indices, choice)
        return code.branch(is_valid, with_row, lambda: total)

    def sums(at: Place) -> Value:
        total = [code.constant(0, element, LANES)]
        for j in code.loop(0, code.field("choices"), carry=total):
            total[0] = added(at, total[0], j)
        return total[0]

    write(block, problem, sums)


def scatter(block: Lengthwise, problem: Scatter) -> None:
    code, rows = block.code, block.walk.along - 1

    def values(at: Place) -> Value:
        return at.dequantize(problem.src, element_of(problem))

    for line in block.lines():
        row, is_valid = _picked(code, problem.indices, line.first.index)
        with code.when(is_valid):
            if problem.dynamic:
                find_scales(line, problem, values, line.first.with_coordinate(rows, row))
            for at in line.places():
                target = at.with_coordinate(rows, row)
                if problem.is_copy:
                    target.store_bits(problem.dst.data, at.load_bits(problem.src.data))
                else:
                    finish(problem, values(at), at, target)


def rotary(block: Lengthwise, problem: Rotary) -> None:
    code = block.code
    pairs = code.field("pairs")
    for line in block.lines():
        angles = _Angles(line, problem)
        if problem.interleaved:
            for at in line.part(0, 2 * pairs).places():
                _turn_neighbours(at, angles, problem)
        else:
            for at in line.part(0, pairs).places():
                other = at.with_coordinate(line.along, at.step + pairs)
                a, b = (place.dequantize(problem.src) for place in (at, other))
                cos, sin = angles.load(at.step, at.count)
                finish(problem, a * cos - b * sin, at)
                finish(problem, b * cos + a * sin, other)
        for at in line.part(2 * pairs, line.length).places():
            finish(problem, at.dequantize(problem.src), at)


class _Angles:
    """The row of the tables that turns a row of src."""

    def __init__(self, line: Line, problem: Rotary) -> None:
        self.first, self.along, self.tables = line.first, line.along, (problem.cos, problem.sin)
        self.is_valid: Value | None = None
        if problem.positions:
            code = self.first.code
            row, self.is_valid = _picked(code, problem.positions, self.first.index)
            self.first = self.first.with_coordinate(
                self.along - 1, code.where(self.is_valid, row, 0)
            )

    def load(self, pair: Index, count: Index) -> list[Value]:
        """The cosines and sines of `count` pairs."""
        at = replace(self.first.with_coordinate(self.along, pair), count=count)
        loaded = [at.load(table) for table in self.tables]
        if self.is_valid is None:
            return loaded
        return [at.code.where(self.is_valid, x, 0.0) for x in loaded]


def _turn_neighbours(at: Place, angles: _Angles, problem: Rotary) -> None:
    x, twice = at.dequantize(problem.src), [lane // 2 for lane in range(LANES)]
    cos, sin = (table.shuffle(twice) for table in angles.load(at.step // 2, at.count // 2))
    signs = at.code.constants([-1.0, 1.0] * (LANES // 2), F32)
    finish(problem, x * cos + x.shuffle([lane ^ 1 for lane in range(LANES)]) * (sin * signs), at)
