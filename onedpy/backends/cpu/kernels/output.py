"""The end of a row kernel: the stages, dynamic scales if dst has them, and the store."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from onedpy.backends.cpu.kernels.dynamic_scales import store_scales
from onedpy.backends.cpu.kernels.tensor import LANES, Access, Dim, Tensor, moved
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.backends.cpu.kernels.walk import Block, Line, Monoid, Place, Term
from onedpy.jit.code import F32, I64, Type, Value, vector
from onedpy.primitives import epilogue
from onedpy.primitives.problem import Arithmetic, Problem


def element_of(problem: Problem) -> Type:
    """The type that a problem computes in."""
    return I64 if problem.arithmetic is Arithmetic.INTEGER else F32


def finish(problem: Problem, x: Value, at: Place, target: Place | None = None) -> None:
    """Pass a vector through the stages, and store it in dst: where it is, or else at `target`."""
    target = target or at
    staged = at.apply(problem.stages, x)
    target.store(problem.dst.data, target.apply(epilogue.quantization(problem.dst), staged))


def write(block: Block, problem: Problem, values: Term) -> None:
    """The last pass over a block."""
    for at in scaled_places(block, problem, values):
        finish(problem, values(at), at)


def scaled_places(block: Block, problem: Problem, values: Term) -> Iterator[Place]:
    """A pass over a block, which finds any dynamic scales of a row before it visits that row."""
    for line in block.lines():
        if problem.dynamic:
            find_scales(line, problem, values, line)
        yield from line.places()


def find_scales(line: Line, problem: Problem, values: Term, target: Line) -> None:
    """Store the dynamic scales of a row's groups, as those of the row `target` of dst."""
    code, rule = target.code, problem.dynamic_range
    group, largest = code.field("group"), Monoid(code.max, code.constant(0, F32))
    scales, *zero_points = (_by_group(tensor) for tensor in problem.dst.operands[1:])

    def magnitude(side: int, at: Place) -> Value:
        result: Value = rule.magnitudes(VectorMath(code), at.apply(problem.stages, values(at)))[
            side
        ]
        return result

    groups = (line.length + group - 1) // group
    for first in code.loop(0, groups, LANES):
        count, found = code.min(groups - first, LANES), code.stack(rule.sides * LANES * 4)
        found.store(code.constant(0, F32, rule.sides * LANES))
        for i in code.loop(0, count):
            part = line.part((first + i) * group, group)
            for side in range(rule.sides):
                found.at((side * LANES + i) * 4).store(
                    part.total(partial(magnitude, side), largest)
                )
        maxima = [found.at(side * LANES * 4).load(vector(F32, LANES)) for side in range(rule.sides)]
        index = moved(target.first, line.walk.along, first)
        store_scales(rule, scales, next(iter(zero_points), None), index, count, maxima)


def _by_group(tensor: Any) -> Tensor:
    """Scales or zero points that are indexed by group, rather than by element."""
    dims = tuple(Dim(1, blocks) for _, blocks in tensor.dims)
    ungrouped: Tensor = replace(tensor, dims=dims, access=Access.SCATTERED)
    return ungrouped
