"""The kernel of pooling, LRN, resampling and depthwise convolution.

A vector's lanes lie along a dim in which they have the same taps. A *run* of vectors lies along a
dim in which a window slides, and its totals stay in registers. That window is unrolled, so a vector
of src is loaded and decoded once for all the outputs of the run that read it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.boxes import box_origin
from onedpy.backends.cpu.kernels.output import element_of
from onedpy.backends.cpu.kernels.tensor import LANES, Tail, apply, moved
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import CACHE_LINE, F32, I32, I64, TASK_PARAMETERS, Code, Index, Value
from onedpy.jit.isa import Isa
from onedpy.memory.dtypes import DataType
from onedpy.primitives import epilogue
from onedpy.primitives.taps import Extents, Sliding
from onedpy.primitives.windows import CHANNELS, Windows

ELEMENTS = {DataType.f32: F32, DataType.s32: I32, DataType.s64: I64}


class Run(NamedTuple):
    dim: int
    window: Sliding
    length: int
    """It is at most LANES, since one vector holds the counts of a run's taps."""


@dataclass(frozen=True)
class WindowKernel:
    isa: Isa
    problem: Windows
    """It comes from `Fields.without_sizes`."""
    total_type: DataType
    order: tuple[int, ...]
    """The dims, as their loops are nested."""
    lane_dim: int
    has_tail: bool
    """Whether the last vector along the lanes' dim is not whole."""
    run: Run | None

    def step(self, dim: int) -> int:
        """The outputs along a dim that are computed at once."""
        if self.run and dim == self.run.dim:
            return self.run.length
        return LANES if dim == self.lane_dim else 1


class Tap(NamedTuple):
    """One tap along one dim."""

    number: Index
    coordinate: Value
    weight: Value | None = None


class TotalMath(VectorMath):
    """Implements `primitives.windows.WindowMath`."""

    def maximum(self, a: Value, b: Value) -> Value:
        larger = self.code.max(b, a)
        return self.code.where(b != b, b, larger) if b.is_float else larger

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.code.multiply_add(a, b, c) if a.is_float else a * b + c


def emit_windows(kernel: WindowKernel) -> Code:
    code = Code(kernel.isa, TASK_PARAMETERS)
    origin = box_origin(code, kernel.order)
    index, listed = list(origin), dict[int, list[Tap]]()

    def loops(dims: Sequence[int]) -> None:
        if not dims:
            return tile()
        d, rule = dims[0], kernel.problem.taps[dims[0]]
        end = code.min(origin[d] + code.field(f"box{d}"), _extents(code, d).dst)
        for output in code.loop(origin[d], end, kernel.step(d)):
            index[d] = output
            if rule and not isinstance(rule, Sliding):  # Its divisions stay out of the inner loops.
                count = rule.count(_extents(code, d))
                listed[d] = [_tap(code, kernel.problem, d, index[d], k) for k in range(count)]
            loops(dims[1:])
        return None

    def tile() -> None:
        def emit(lanes: Index) -> None:
            Tile(code, kernel, index, lanes, listed).emit()

        left = _extents(code, kernel.lane_dim).dst - index[kernel.lane_dim]
        if kernel.has_tail:
            code.branch(left >= LANES, partial(emit, LANES), partial(emit, Tail.of(left)))
        else:
            emit(LANES)

    loops(kernel.order)
    return code


def _extents(code: Code, dim: int) -> Extents:
    return Extents(code.field(f"src_extent{dim}"), code.field(f"extent{dim}"))


def _tap(code: Code, problem: Windows, dim: int, output: Index, number: Index) -> Tap:
    rule = problem.taps[dim]
    assert rule
    arguments: Any = VectorMath(code), output, code.index(number), _extents(code, dim)
    if not rule.has_weights:
        return Tap(number, rule.coordinate(*arguments))
    above, below = rule.weight(*arguments)
    return Tap(number, rule.coordinate(*arguments), above.to(F32) / below.to(F32))


class Tile:
    """Emits a run of vectors of dst, each of `lanes` outputs, that starts at `index`."""

    def __init__(
        self,
        code: Code,
        kernel: WindowKernel,
        index: Sequence[Index],
        lanes: Index,
        listed: Mapping[int, Sequence[Tap]],
    ) -> None:
        self.code, self.run, self.index, self.lanes = code, kernel.run, index, lanes
        self.listed = listed
        """The taps that are already known, by dim. Those of the other dims are loops."""
        self.problem: Any = kernel.problem
        self.math = TotalMath(code)
        self.element = ELEMENTS[kernel.total_type]
        self.length = kernel.run.length if kernel.run else 1
        identity = code.constant(self.problem.identity(kernel.total_type), self.element, LANES)
        self.totals = [*[identity] * self.length, code.constant(0, I32, LANES)]
        """The run's totals, and then a vector that counts the taps of each."""
        self.flips = None
        scales: Any = kernel.problem.reversing_scales
        if scales:
            is_negative = scales.load(code, index, lanes) < 0.0
            self.flips = is_negative.to(formats.storage(self.problem.src.dtype))

    def emit(self) -> None:
        dims = [d for d, rule in enumerate(self.problem.taps) if rule]
        self._add_rows([d for d in dims if not (self.run and d == self.run.dim)], {})
        *totals, counts = self.totals
        if not self.run:
            self._store(self.index, totals[0], counts.reduce(operator.add))
            return
        # The epilogue is a loop, so that a long one is compiled only once.
        code, size = self.code, totals[0].bits * LANES // 8
        spilled, spilled_counts = code.stack(self.length * size), code.stack(4 * LANES)
        for i, total in enumerate(totals):
            spilled.at(i * size).store(total)
        if self.problem.needs_count:
            spilled_counts.store(counts)
        left = _extents(code, self.run.dim).dst - self.index[self.run.dim]
        for output in code.loop(0, code.min(left, self.length)):
            total = spilled.at(output * size).load(totals[0].type)
            count = spilled_counts.at(output * 4).load(I32)
            self._store(moved(self.index, self.run.dim, output), total, count)

    def _add_rows(self, dims: Sequence[int], taps: Mapping[int, Tap]) -> None:
        """Add the rows at these taps, and at every tap in src along these other dims."""
        if not dims:
            self._add_row(taps)
            return
        for tap in self._taps(dims[0]):
            with self._if_inside(dims[0], tap.coordinate):
                self._add_rows(dims[1:], {**taps, dims[0]: tap})

    def _taps(self, dim: int) -> Iterator[Tap]:
        if dim in self.listed:
            yield from self.listed[dim]
            return
        for number in self.code.loop(0, self.problem.taps[dim].slide.taps, carry=self.totals):
            yield _tap(self.code, self.problem, dim, self.index[dim], number)

    def _if_inside(self, dim: int, coordinate: Value) -> Any:
        code, extent = self.code, _extents(self.code, dim).src
        is_inside = Value(code, code.builder.icmp_unsigned("<", coordinate.raw, extent.raw))
        return code.when(is_inside, self.totals)

    def _add_row(self, taps: Mapping[int, Tap]) -> None:
        index = [taps[d].coordinate if d in taps else i for d, i in enumerate(self.index)]
        if not self.run:
            self._add(index, [(0, self._factor(taps, 0))])
            return
        dim, window, length = self.run
        factors = [self._factor(taps, tap) for tap in range(window.slide.taps)]
        origin, step, src = window.origin(index[dim]), window.origin(length), self.problem.src.data
        # A strided window does too little with each cache line to hide the wait for the next run's.
        prefetches = step > length and src.dtype.nbytes(LANES) >= CACHE_LINE
        for place, readers in window.footprint(length).items():
            index[dim] = origin + place
            with self._if_inside(dim, origin + place):
                self._add(index, [(output, factors[tap]) for output, tap in readers])
                if prefetches and 0 <= place < step:
                    src.prefetch(self.code, moved(index, dim, step), level=1)

    def _add(self, index: Sequence[Index], readers: Sequence[tuple[int, Value | None]]) -> None:
        """Add a vector of src to the totals of these outputs, each with its factor."""
        problem, totals = self.problem, self.totals
        term = problem.term(self._dequantized(problem.src, index, self.flips))
        for output, factor in readers:
            totals[output] = problem.add(self.math, totals[output], term, factor)
        if problem.needs_count:
            outputs = [output for output, _ in readers]
            totals[-1] += self.code.constants([int(i in outputs) for i in range(LANES)], I32)

    def _factor(self, taps: Mapping[int, Tap], tap_of_run: int) -> Value | None:
        if self.problem.weights:
            spatial = range(CHANNELS + 1, len(self.index))
            numbers = (taps[d].number if d in taps else tap_of_run for d in spatial)
            return self._dequantized(self.problem.weights, [self.index[CHANNELS], 0, *numbers])
        weights = [tap.weight for tap in taps.values() if tap.weight is not None]
        return reduce(operator.mul, weights) if weights else None

    def _dequantized(
        self, tensor: Any, index: Sequence[Index], flips: Value | None = None
    ) -> Value:
        if flips is None:
            x = tensor.data.load(self.code, index, self.lanes, self.element)
        else:
            bits = tensor.data.load_bits(self.code, index, self.lanes)
            x = formats.decode(bits ^ flips, tensor.dtype, self.element)
        return apply(epilogue.dequantization(tensor), x, index, self.lanes)

    def _store(self, index: Sequence[Index], total: Value, count: Value) -> None:
        code, problem, real = self.code, self.problem, element_of(self.problem)

        def load(tensor: Any) -> Any:
            return tensor.load(code, index, self.lanes, real)

        x = problem.finish(self.math, total.to(real), count.to(real), load)
        x = apply(problem.epilogue, x, index, self.lanes)
        problem.dst.data.store_bits(code, index, self.lanes, formats.encode(x, problem.dst.dtype))
