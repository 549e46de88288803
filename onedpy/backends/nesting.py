"""What the engine-independent implementations share: nested problems, and ways into a view."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from onedpy.execution.implementation import Decline, Implementation, Rank, Step, by_rank, schedule
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Tag
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Elementwise, Problem
from onedpy.primitives.views import NoView, View, viewed
from onedpy.runtime.device import Device

P = TypeVar("P", bound=Problem)

EXACT_TYPES = {
    Arithmetic.INTEGER: DataType.s32,
    Arithmetic.SINGLE: DataType.f32,
    Arithmetic.DOUBLE: DataType.f64,
}
"""The types in which values wait between two kernels, without being rounded."""


class Nesting(Implementation[Device, P]):
    """Takes every problem of its kind, and hands the work to the engine's other kernels."""

    name = "nested"
    is_generic = True

    def nest(self, problem: Problem, scratch: Scratchpad, name: str) -> list[Step]:
        """The steps of a nested problem. So that recordings stay native, Python comes last."""

        def candidates() -> Iterator[tuple[Rank, Implementation[Any, Any]]]:
            for kind in self.device.implementations(problem.kind):
                if kind.is_generic or not kind.runs_in_python:
                    with contextlib.suppress(Decline):
                        implementation = kind(self.device, problem)
                        schedule(implementation, problem, Scratchpad())
                        yield implementation.rank(problem), implementation

        return schedule(next(by_rank(candidates())), problem, scratch.nested(name))

    def read_as(
        self, view: View, tensor: Quantized, dtype: DataType, layout: Tag, scratch: Scratchpad
    ) -> tuple[Quantized, list[Step]]:
        """A view of an input, and the steps that first copy it to `layout` if there is no view.

        If its scales or zero points have no view either, the copy is dequantised to `dtype`.
        """
        with contextlib.suppress(NoView):
            return viewed(tensor, view), []
        try:
            viewed((tensor.scales, tensor.zero_points), view)
            source, dtype = Quantized(tensor.data), tensor.dtype
        except NoView:
            source = tensor
        name = tensor.data.name
        copy = Operand.book(scratch, name, MemoryDesc(tensor.desc.dims, dtype, layout))
        steps = self.nest(Elementwise(src=source, dst=Quantized(copy)), scratch, name)
        return viewed(
            replace(tensor, data=copy) if source.is_bare else Quantized(copy), view
        ), steps


class Viewing(Nesting[P]):
    """Writes to views of dst. If there are none, the result waits in scratch for its epilogue."""

    @abstractmethod
    def steps(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        """Raises NoView, before it books anything, if dst or a stage's operand has no view."""

    def result_type(self, problem: P) -> DataType:
        """The type in which the result waits."""
        return EXACT_TYPES[problem.arithmetic] if problem.epilogue else problem.dst.dtype

    def schedule(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        if not problem.dst.desc.is_empty:
            with contextlib.suppress(NoView):
                return self.steps(problem, scratch)
        desc = MemoryDesc(problem.dst.desc.dims, self.result_type(problem))
        result = Quantized(Operand.book(scratch, "result", desc))
        bare = replace(problem, dst=result, stages=(), dynamic=False)
        first = () if desc.is_empty else self.steps(bare, scratch)
        return [*first, *self.nest(epilogue_of(problem, result), scratch, "epilogue")]


def epilogue_of(problem: Problem, src: Quantized) -> Elementwise:
    """The problem's epilogue, as a pass over these values."""
    return Elementwise(src=src, dst=problem.dst, stages=problem.stages, dynamic=problem.dynamic)
