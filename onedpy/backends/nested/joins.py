"""Concat and long sums, on any engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onedpy.backends.nested.nesting import Nesting, Viewing, epilogue_of
from onedpy.execution.implementation import Relocated, Step
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.composite import (
    MAX_TERMS,
    Concat,
    LongSum,
)
from onedpy.primitives.operand import Operand, Quantized, mapped
from onedpy.primitives.problem import Elementwise
from onedpy.primitives.views import NoView, cut, with_flat_images


class NestedConcat(Viewing[Concat]):
    """A reorder for each source, into its own part of dst."""

    def steps(self, problem: Concat, scratch: Scratchpad) -> Sequence[Step]:
        if problem.dynamic:
            raise NoView
        axis, start, parts = problem.axis, 0, []
        for src in (src for src in problem.inputs if not src.desc.is_empty):
            view = cut(axis, start, src.desc.dims[axis], problem.dst.desc.dims[axis])
            dst, stages = mapped((problem.dst, problem.stages), view)
            parts.append(with_flat_images(Elementwise(src=src, dst=dst, stages=stages)))
            start += src.desc.dims[axis]
        return [step for part in parts for step in self._at_offsets(part, scratch)]

    def _at_offsets(self, part: Elementwise, scratch: Scratchpad) -> list[Step]:
        """Kernels take aligned addresses, so only the rest of an offset stays in a descriptor."""
        alignment, places = self.device.alignment, {}

        def rebased(operand: Operand) -> Operand:
            desc = operand.desc
            units, bits = divmod(desc.offset * desc.dtype.bits, 8 * alignment)
            places[operand.name] = operand.name, units * alignment
            offset = int(bits // desc.dtype.bits)
            moved = MemoryDesc.from_axes(
                desc.dims, desc.dtype, desc.axes, offset=offset, padded_dims=desc.padded_dims
            )
            return replace(operand, desc=moved)

        steps = self.nest(mapped(part, rebased), scratch, part.src.data.name)
        return [Relocated(step, places) for step in steps]


class NestedSum(Nesting[LongSum]):
    """A few sources at a time are added to a total in scratch."""

    def schedule(self, problem: LongSum, scratch: Scratchpad) -> Sequence[Step]:
        dst, src, stages, steps = problem.dst.desc, problem.src, problem.stages, []
        desc = MemoryDesc(dst.dims, problem.arithmetic.exact_type, dst.dense_tag)
        total = Quantized(Operand.book(scratch, "total", desc))
        while len(stages) > MAX_TERMS:
            some = Elementwise(src=src, dst=total, stages=stages[:MAX_TERMS])
            steps += self.nest(some, scratch, f"terms{len(stages)}")
            src, stages = total, stages[MAX_TERMS:]
        last = epilogue_of(replace(problem, stages=stages), src)
        return [*steps, *self.nest(last, scratch, "last")]
