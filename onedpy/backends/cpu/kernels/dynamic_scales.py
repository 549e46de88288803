"""The first pass of dynamic quantisation: each group's scale, and its zero point if any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.boxes import box_origin, valid_extents
from onedpy.backends.cpu.kernels.tensor import LANES, READ_AHEAD, Tensor, apply, moved, tail_mask
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import F32, TASK_PARAMETERS, Code, Index, Value
from onedpy.jit.isa import Isa
from onedpy.primitives.epilogue import Stage
from onedpy.primitives.formulas import DynamicRange

Reducer = Callable[[list[Index], list[Value]], list[Value]]
"""Takes an index and the largest magnitudes so far, and returns the updated maxima."""


@dataclass(frozen=True)
class DynamicScalesKernel:
    isa: Isa
    src: Tensor
    stages: tuple[Stage, ...]
    scales: Tensor  # It is indexed by group, not by element.
    zero_points: Tensor | None
    rule: DynamicRange
    is_per_lane: bool  # Whether each lane of a vector of src belongs to a different group.
    offsets: Tensor | None


def emit_dynamic_scales(kernel: DynamicScalesKernel) -> Code:
    """Emit a task that computes the scales of consecutive groups along src's vector axis."""
    code = Code(kernel.isa, TASK_PARAMETERS)
    src, scales, along, rank = kernel.src, kernel.scales, kernel.src.along, len(kernel.src.dims)
    others = [d for d in range(rank) if d != along]
    extents = valid_extents(code, rank, kernel.offsets)
    groups = [code.field(f"group{d}") for d in range(rank)]
    origin = box_origin(code, [*others, along])
    rule, math = kernel.rule, VectorMath(code)
    zeros = [code.constant(0, F32, LANES)] * rule.sides

    def magnitudes(index: Sequence[Index]) -> tuple[Value, ...]:
        count = extents[along] - index[along]
        src.prefetch(code, moved(index, along, READ_AHEAD))
        value = apply(kernel.stages, src.load(code, index, count), index, count)
        return rule.magnitudes(math, value)

    def over_group(
        axes: Sequence[int], index: list[Index], reducer: Reducer, largest: list[Value]
    ) -> list[Value]:
        if not axes:
            return reducer(index, largest)
        d, carry = axes[0], list(largest)
        start = groups[d] * origin[d]
        for i in code.loop(start, code.min(start + groups[d], extents[d]), carry=carry):
            carry[:] = over_group(axes[1:], moved(index, d, i), reducer, carry)
        return carry

    def lanewise(index: list[Index], largest: list[Value]) -> list[Value]:
        return list(map(code.max, magnitudes(index), largest))

    def across_lanes(group: Value) -> list[Value]:
        start = group * groups[along]
        end = code.min(start + groups[along], extents[along])

        def within(i: Value, magnitude: Value) -> Value:
            def trimmed() -> Value:
                mask = tail_mask(code, end - i) & ~tail_mask(code, start - i)
                return code.where(mask, magnitude, 0.0)

            return code.branch((i >= start) & (i + LANES <= end), lambda: magnitude, trimmed)

        def reducer(index: list[Index], largest: list[Value]) -> list[Value]:
            carry = list(largest)
            for i in code.loop(start & -LANES, end, LANES, carry):
                own = [within(i, magnitude) for magnitude in magnitudes(moved(index, along, i))]
                carry[:] = map(code.max, own, list(carry))
            return carry

        return [side.reduce(code.max) for side in over_group(others, [0] * rank, reducer, zeros)]

    group_count = (extents[along] + groups[along] - 1) // groups[along]
    for d in others:
        group_count = code.where(groups[d] * origin[d] < extents[d], group_count, 0)
    last = code.min(origin[along] + code.field(f"box{along}"), group_count)
    for first in code.loop(origin[along], last, LANES):
        if kernel.is_per_lane:
            maxima = over_group(others, moved([0] * rank, along, first), lanewise, zeros)
        else:
            found = [code.stack(LANES * 4) for _ in zeros]
            for side, zero in zip(found, zeros, strict=True):
                side.store(zero)
            for i in code.loop(0, code.min(last - first, LANES)):
                for side, largest in zip(found, across_lanes(first + i), strict=True):
                    side.at(i * 4).store(largest)
            maxima = [side.load(zeros[0].type) for side in found]
        index = [first if d == along else origin[d] for d in range(rank)]
        store_scales(rule, scales, kernel.zero_points, index, last - first, maxima)
    return code


def store_scales(
    rule: DynamicRange,
    scales: Tensor,
    zero_points: Tensor | None,
    index: Sequence[Index],
    count: Index,
    maxima: Sequence[Value],
) -> None:
    """Store the scales and zero points of `count` groups, which have a lane of `maxima` each."""
    code = maxima[0].code
    stored = formats.encode(rule.scale(VectorMath(code), maxima), scales.dtype)
    scales.store_bits(code, index, count, stored)
    if zero_points:
        values = rule.zero_point(VectorMath(code), maxima, formats.decode(stored, scales.dtype))
        zero_points.store_bits(code, index, count, formats.encode(values, zero_points.dtype))
