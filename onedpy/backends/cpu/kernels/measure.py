"""The first pass of dynamic quantisation: each group's largest magnitude, and from it its scale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onedpy.backends.cpu.isa import Isa
from onedpy.backends.cpu.jit.code import F32, TASK_PARAMETERS, Code, Index, Value
from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.boxes import box_corner, live_extents
from onedpy.backends.cpu.kernels.tensor import LANES, READ_AHEAD, Tensor, apply, lanes_below, moved
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.memory.dtypes import DataType
from onedpy.primitives import formulas
from onedpy.primitives.epilogue import Stage

Fold = Callable[[list[Index], Value], Value]
"""Takes an index and the largest magnitudes so far, and gives the new ones."""


@dataclass(frozen=True)
class Measure:
    isa: Isa
    src: Tensor
    stages: tuple[Stage, ...]
    scales: Tensor  # indexed by group
    dtype: DataType  # of the data that the scales are for
    is_per_lane: bool  # whether each lane of a vector of src belongs to another group
    offsets: Tensor | None


def emit_measure(measure: Measure) -> Code:
    """A task stores the scales of a run of groups along src's vectors."""
    code = Code(measure.isa, TASK_PARAMETERS)
    src, scales, along, rank = measure.src, measure.scales, measure.src.along, len(measure.src.dims)
    others = [d for d in range(rank) if d != along]
    extents = live_extents(code, rank, measure.offsets)
    groups = [code.field(f"group{d}") for d in range(rank)]
    corner = box_corner(code, [*others, along])
    zeros = code.constant(0, F32, LANES)

    def sizes(index: Sequence[Index]) -> Value:
        count = extents[along] - index[along]
        src.prefetch(code, moved(index, along, READ_AHEAD))
        value = apply(measure.stages, src.load(code, index, count), index, count)
        return code.lanewise("fabs", value)

    def over_group(axes: Sequence[int], index: list[Index], fold: Fold, largest: Value) -> Value:
        if not axes:
            return fold(index, largest)
        d, carry = axes[0], [largest]
        start = groups[d] * corner[d]
        for i in code.loop(start, code.min(start + groups[d], extents[d]), carry=carry):
            carry[0] = over_group(axes[1:], moved(index, d, i), fold, carry[0])
        return carry[0]

    def lanewise(index: list[Index], largest: Value) -> Value:
        return code.max(sizes(index), largest)  # which passes over NaN

    def across_lanes(group: Value) -> Value:
        start = group * groups[along]
        end = code.min(start + groups[along], extents[along])

        def within(i: Value, size: Value) -> Value:
            def trimmed() -> Value:
                mask = lanes_below(code, end - i) & ~lanes_below(code, start - i)
                return code.where(mask, size, 0.0)

            return code.branch((i >= start) & (i + LANES <= end), lambda: size, trimmed)

        def fold(index: list[Index], largest: Value) -> Value:
            carry = [largest]
            for i in code.loop(start & -LANES, end, LANES, carry):
                carry[0] = code.max(within(i, sizes(moved(index, along, i))), carry[0])
            return carry[0]

        return over_group(others, [0] * rank, fold, zeros).reduce(code.max)

    live = (extents[along] + groups[along] - 1) // groups[along]
    for d in others:
        live = code.where(groups[d] * corner[d] < extents[d], live, 0)
    last = code.min(corner[along] + code.field(f"box{along}"), live)
    for first in code.loop(corner[along], last, LANES):
        if measure.is_per_lane:
            amax = over_group(others, moved([0] * rank, along, first), lanewise, zeros)
        else:
            found = code.stack(LANES * 4)
            found.store(zeros)
            for i in code.loop(0, code.min(last - first, LANES)):
                found.at(i * 4).store(across_lanes(first + i))
            amax = found.load(zeros.type)
        values = formulas.dynamic_scale(VectorMath(code), amax, measure.dtype, scales.dtype)
        index = [first if d == along else corner[d] for d in range(rank)]
        scales.store_bits(code, index, last - first, formats.encode(values, scales.dtype))
    return code
