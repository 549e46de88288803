"""The kernels that reduce each row to a few numbers: norms, softmax and reductions."""

from __future__ import annotations

from functools import partial

from onedpy.backends.cpu.kernels.output import element_of, finish, scaled_places, write
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.backends.cpu.kernels.walk import Block, Monoid, PerRow, Place
from onedpy.jit.code import CACHE_LINE, F32, POINTER, Value, vector
from onedpy.primitives.epilogue import value
from onedpy.primitives.rows import Norm, Reduction, Softmax


def norm(block: Block, problem: Norm) -> None:
    """The variance is that of the centred values, so that a large mean cancels nothing."""
    code, m = block.code, VectorMath(block.code)
    length = code.field("length").to(F32)

    def summed(at: Place) -> Value:
        return at.apply(problem.prologue, at.dequantize(problem.src))

    means = None
    if not problem.rms:
        means = block.update(block.fold(summed, Monoid.sum(code)), lambda total: total / length)

    def centred(at: Place, x: Value) -> Value:
        return x - block.read(means, at) if means else x

    def square(at: Place) -> Value:
        x = centred(at, summed(at))
        return x * x

    factors = block.fold(square, Monoid.sum(code))
    block.update(factors, lambda total: 1.0 / m.sqrt(total / length + value(m, problem.eps)))

    def normalized(at: Place, x: Value) -> Value:
        return centred(at, x) * block.read(factors, at)

    for at in scaled_places(block, problem, lambda at: normalized(at, summed(at))):
        x = summed(at)
        finish(problem, normalized(at, x), at)
        if problem.residual_dst:
            at.store(problem.residual_dst, x)


def softmax(block: Block, problem: Softmax) -> None:
    """The powers wait in the thread's scratch for their sum. A NaN reaches a row through that."""
    code, m = block.code, VectorMath(block.code)
    largest = Monoid(code.max, code.constant(-float("inf"), F32))
    maxima = block.fold(lambda at: at.dequantize(problem.src), largest)

    def shifted(at: Place) -> Value:
        return at.dequantize(problem.src) - block.read(maxima, at)

    if problem.log:
        sums = block.fold(lambda at: m.exp_of_negative(shifted(at)), Monoid.sum(code))
        logs = block.update(sums, m.log)
        write(block, problem, lambda at: shifted(at) - block.read(logs, at))
        return

    own = code.field("scratch", POINTER).at(code.arguments[1] * code.field("thread_bytes"))
    powers = own.at(-own.number & CACHE_LINE - 1)

    def kept(at: Place) -> Value:
        return powers.at(block.slot(at) * 4)

    def power(at: Place) -> Value:
        result = m.exp_of_negative(shifted(at))
        kept(at).store(result)
        return result

    factors = block.update(block.fold(power, Monoid.sum(code)), lambda total: 1.0 / total)
    write(block, problem, lambda at: kept(at).load(vector(F32, LANES)) * block.read(factors, at))


def reduction(block: Block, problem: Reduction, partials: Tensor | None = None) -> None:
    """With `partials`, it reads those totals of the rows' pieces in place of src."""
    code = block.code
    totals, length = _totals(block, problem, partials), code.field("length").to(F32)
    for at in block.row_vectors():
        finish(problem, problem.finish(VectorMath(code), totals.load(at.row), length), at)


def reduction_of_pieces(block: Block, problem: Reduction, partials: Tensor, axis: int) -> None:
    """Store the totals of a piece of each row. The pieces follow one another along `axis`."""
    code, totals = block.code, _totals(block, problem)
    piece = code.index(block.origin[axis]) // code.field(f"box{axis}")
    for at in block.row_vectors():
        at.with_coordinate(axis, piece).store(partials, totals.load(at.row))


def _totals(block: Block, problem: Reduction, partials: Tensor | None = None) -> PerRow:
    m, element = VectorMath(block.code), element_of(problem)

    def term(at: Place) -> Value:
        if partials:
            return at.load(partials, element)
        result: Value = problem.term(m, at.dequantize(problem.src, element))
        return result

    identity = block.code.constant(problem.identity, element)
    return block.fold(term, Monoid(partial(problem.combine, m), identity))
