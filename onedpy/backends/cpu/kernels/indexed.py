"""The kernels in which an index picks a row: gather, scatter and rotary embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onedpy.backends.cpu.kernels.formats import storage
from onedpy.backends.cpu.kernels.output import element_of, find_scales, finish, write
from onedpy.backends.cpu.kernels.tensor import LANES
from onedpy.backends.cpu.kernels.walk import Block, Line, Place
from onedpy.jit.code import F32, I64, Code, Index, Value
from onedpy.primitives.heads import Rotary
from onedpy.primitives.indexing import Gather, Scatter


def _picked(code: Code, indices: Any, index: Sequence[Index]) -> tuple[Value, Value]:
    """One of the indices, and whether it is a row of the table that it indexes."""
    row = indices.load_one(code, index, I64)
    return row, (row >= 0) & (row < code.field("table_rows"))


def gather_bits(block: Block, problem: Gather) -> None:
    code, dst = block.code, problem.dst.data

    def copy(line: Line, source: Line) -> None:
        for at in line.places():
            at.store_bits(dst, at.on(source).load_bits(problem.src.data))

    def clear(line: Line) -> None:
        for at in line.places():
            at.store_bits(dst, code.constant(0, storage(dst.dtype), LANES))

    for line in block.lines():
        row, is_valid = _picked(code, problem.indices, [line.first[line.walk.along - 1], 0])
        code.branch(is_valid, partial(copy, line, line.in_row(row)), partial(clear, line))


def gather(block: Block, problem: Gather) -> None:
    code, element = block.code, element_of(problem)
    factors: Any = problem.factors

    def added(at: Place, total: Value, j: Value) -> Value:
        def with_row() -> Value:
            source = replace(at, line=at.line.in_row(row), before=code.bookmark())
            x = source.dequantize(problem.src, element)
            return total + (x * factors.load_one(code, choice) if factors else x)

        choice = at.line.first[block.walk.along - 1], j
        row, is_valid = _picked(code, problem.indices, choice)
        return code.branch(is_valid, with_row, lambda: total)

    def sums(at: Place) -> Value:
        total = [code.constant(0, element, LANES)]
        for j in code.loop(0, code.field("choices"), carry=total):
            total[0] = added(at, total[0], j)
        return total[0]

    write(block, problem, sums)


def scatter(block: Block, problem: Scatter) -> None:
    def values(at: Place) -> Value:
        return at.dequantize(problem.src, element_of(problem))

    for line in block.lines():
        row, is_valid = _picked(block.code, problem.indices, line.first)
        target = line.in_row(row)
        with block.code.when(is_valid):
            if problem.dynamic:
                find_scales(line, problem, values, target)
            for at in line.places():
                if problem.is_copy:
                    at.on(target).store_bits(problem.dst.data, at.load_bits(problem.src.data))
                else:
                    finish(problem, values(at), at, at.on(target))


def rotary(block: Block, problem: Rotary) -> None:
    pairs = block.code.field("pairs")
    for line in block.lines():
        angles = _Angles(line, problem)
        if problem.interleaved:
            for at in line.part(0, 2 * pairs).places():
                block.prefetch_next(problem.src.data, at)
                _turn_neighbours(at, angles, problem)
        else:
            second_half = line.part(pairs, pairs)
            for at in line.part(0, pairs).places():
                other = at.on(second_half)
                a, b = (place.dequantize(problem.src) for place in (at, other))
                cos, sin = angles.load(at)
                for place in (at, other):
                    block.prefetch_next(problem.src.data, place)
                finish(problem, a * cos - b * sin, at)
                finish(problem, b * cos + a * sin, other)
        for at in line.part(2 * pairs, line.length).places():
            finish(problem, at.dequantize(problem.src), at)


class _Angles:
    """The row of the tables that turns a row of src."""

    def __init__(self, line: Line, problem: Rotary) -> None:
        self.line, self.tables = line, (problem.cos, problem.sin)
        self.is_valid: Value | None = None
        if problem.positions:
            row, self.is_valid = _picked(line.code, problem.positions, line.first)
            self.line = line.in_row(line.code.where(self.is_valid, row, 0))

    def load(self, at: Place) -> list[Value]:
        """The cosines and the sines. `at` counts pairs."""
        loaded = [at.on(self.line).load(table) for table in self.tables]
        if self.is_valid is None:
            return loaded
        return [at.code.where(self.is_valid, x, 0.0) for x in loaded]


def _turn_neighbours(at: Place, angles: _Angles, problem: Rotary) -> None:
    x, twice = at.dequantize(problem.src), [lane // 2 for lane in range(LANES)]
    pairs = replace(at, step=at.step // 2, count=at.count // 2)
    cos, sin = (table.shuffle(twice) for table in angles.load(pairs))
    signs = at.code.constants([-1.0, 1.0] * (LANES // 2), F32)
    finish(problem, x * cos + x.shuffle([lane ^ 1 for lane in range(LANES)]) * (sin * signs), at)
