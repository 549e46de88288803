"""The kernels that reduce each row to a few numbers: norms, softmax and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from onedpy.backends.cpu.kernels.output import element_of, finish, scaled_places, write
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.backends.cpu.kernels.walk import Abreast, Block, Monoid, PerRow, Place, Term
from onedpy.jit.code import CACHE_LINE, F32, POINTER, Value, vector
from onedpy.primitives.epilogue import value
from onedpy.primitives.operand import Quantized
from onedpy.primitives.rows import Norm, Reduction, Softmax

LINES_AHEAD = 2  # The hardware's prefetcher does not follow a block from one line to the next.
FLAT = 16  # A row is flat if its mean is more than this many standard deviations from 0.


def norm(block: Block, problem: Norm) -> None:
    code, m = block.code, VectorMath(block.code)
    length = code.field("length").to(F32)

    def summed(at: Place) -> Value:
        return at.apply(problem.prologue, at.dequantize(problem.src))

    means = None
    if problem.rms:
        factors = block.fold(summed, Monoid.sum_of_squares(code))
    else:
        means, factors = _moments(
            block, summed, length, partial(block.prefetch_output, problem.dst.data)
        )
    block.update(factors, lambda total: 1.0 / m.sqrt(total / length + value(m, problem.eps)))

    def normalized(at: Place, x: Value) -> Value:
        return (x - block.read(means, at) if means else x) * block.read(factors, at)

    # On tensors that are in the cache, an RMS norm has too little arithmetic to hide a prefetch.
    is_light = problem.rms and not block.walk.is_nontemporal
    prefetched = () if is_light else (problem.src.data, problem.residual)
    for at in scaled_places(block, problem, lambda at: normalized(at, summed(at))):
        x = summed(at)
        for tensor in filter(None, prefetched):
            block.prefetch_next(tensor, at)
        finish(problem, normalized(at, x), at)
        if problem.residual_dst:
            at.store(problem.residual_dst, x)


def softmax(block: Block, problem: Softmax, uses_scratch: bool) -> None:
    """The powers wait for their sum in dst, or in scratch. A NaN spoils its row through the sum."""
    code, m, dst = block.code, VectorMath(block.code), problem.dst.data
    largest = Monoid(code.max, code.constant(-math.inf, F32))
    maxima = block.fold(lambda at: at.dequantize(problem.src), largest)
    if uses_scratch:
        own = code.field("scratch", POINTER).at(code.arguments[1] * code.field("thread_bytes"))
        scratch = own.at(-own.number & CACHE_LINE - 1)

    def shifted(at: Place) -> Value:
        return at.dequantize(problem.src) - block.read(maxima, at)

    def power(at: Place) -> Value:
        result = m.exp_of_negative(shifted(at))
        block.prefetch_next(problem.src.data, at)
        if uses_scratch:
            block.slot(scratch, at).store(result)
        if uses_scratch or problem.log:
            block.prefetch_output(dst, at)
        else:
            at.store(dst, result)
        return result

    def kept(at: Place) -> Value:
        return block.slot(scratch, at).load(vector(F32, LANES)) if uses_scratch else at.load(dst)

    sums = block.fold(power, Monoid.sum(code))
    if problem.log:
        logs = block.update(sums, m.log)
        write(block, problem, lambda at: shifted(at) - block.read(logs, at))
    else:
        factors = block.update(sums, lambda total: 1.0 / total)
        write(block, problem, lambda at: kept(at) * block.read(factors, at))


def reduction(block: Block, problem: Reduction, partials: Tensor | None = None) -> None:
    """With `partials`, it reads those totals of the rows' pieces in place of src."""
    code = block.code
    totals, length = _totals(block, problem, partials), code.field("length").to(F32)
    for at in block.abreast.places():
        finish(problem, problem.finish(VectorMath(code), totals.load(at.step), length), at)


def reduction_of_pieces(block: Block, problem: Reduction, partials: Tensor, axis: int) -> None:
    """Store the totals of a piece of each row. The pieces follow one another along `axis`."""
    totals = _totals(block, problem)
    for at in _places_of_piece(block, axis):
        at.store(partials, totals.load(at.step))


def moments_of_pieces(block: Block, src: Quantized, moments: Sequence[Tensor], axis: int) -> None:
    """Store the count, the mean and the squared deviations of a piece of each row."""
    count = block.lengths[axis].to(F32)
    means, squares = _moments(
        block,
        lambda at: at.dequantize(src),
        count,
        lambda at: at.prefetch(src.data, axis, block.lengths[axis]),
    )
    for at in _places_of_piece(block, axis):
        values = count.splat(LANES), means.load(at.step), squares.load(at.step)
        for tensor, x in zip(moments, values, strict=True):
            at.store(tensor, x)


def merged_moments(block: Block, moments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Store each row's mean and variance, given the moments of its pieces."""
    code, (counts, means, squares) = block.code, moments

    def average(term: Term) -> PerRow:
        totals = block.fold(term, Monoid.sum(code))
        return block.update(totals, lambda total: total / code.field("length").to(F32))

    def distance(at: Place) -> Value:
        return at.load(means) - block.read(mean, at)

    # The first mean is rough, and that of the distances from it shifts it.
    mean = average(lambda at: at.load(counts) * at.load(means))
    block.update(mean, Value.__add__, average(lambda at: at.load(counts) * distance(at)))
    variance = average(lambda at: at.load(squares) + at.load(counts) * distance(at) * distance(at))
    for at in block.abreast.places():
        for tensor, numbers in zip(results, (mean, variance), strict=True):
            at.store(tensor, numbers.load(at.step))


def _moments(
    block: Block, term: Term, count: Value, prefetch: Callable[[Place], None]
) -> tuple[PerRow, PerRow]:
    """Each row's mean, and its squared deviations from that, in which a large mean cancels nothing.

    The few ulps by which a sum is off would show in a flat row, so two more passes correct it.
    """
    code = block.code

    def deviation(at: Place) -> Value:
        return term(at) - block.read(means, at)

    def prefetching_deviation(at: Place) -> Value:
        prefetch(at)
        return deviation(at)

    def flatness(mean: Value, squared: Value) -> Value:
        return mean * mean * (count / FLAT**2) - squared

    def shifted(mean: Value, squared: Value, total: Value) -> Value:
        return code.where(flatness(mean, squared) > 0, mean + total / count, mean)

    means = block.update(block.fold(term, Monoid.sum(code)), lambda total: total / count)
    squares = block.fold(prefetching_deviation, Monoid.sum_of_squares(code))
    flattest = block.abreast.total(
        lambda at: flatness(means.load(at.step), squares.load(at.step)),
        Monoid(code.max, code.constant(0, F32)),
    )
    with code.when(flattest > 0):
        block.update(means, shifted, squares, block.fold(deviation, Monoid.sum(code)))
        corrected = block.fold(deviation, Monoid.sum_of_squares(code))
        block.update(squares, lambda _, new: new, corrected)
    return means, squares


def _places_of_piece(block: Block, axis: int) -> Iterator[Place]:
    """Where a block's results go, in a tensor that has one for each piece along `axis`."""
    piece = block.code.index(block.origin[axis]) // block.code.field(f"box{axis}")
    first = [piece if d == axis else i for d, i in enumerate(block.origin)]
    return replace(block.abreast, first=first).places()


def _totals(block: Block, problem: Reduction, partials: Tensor | None = None) -> PerRow:
    m, element = VectorMath(block.code), element_of(problem)

    def term(at: Place) -> Value:
        if partials:
            return at.load(partials, element)
        if isinstance(block, Abreast):
            at.prefetch(problem.src.data, block.walk.axes[-1], LINES_AHEAD)
        result: Value = problem.term(m, at.dequantize(problem.src, element))
        return result

    identity = block.code.constant(problem.identity, element)
    return block.fold(term, Monoid(partial(problem.combine, m), identity))
