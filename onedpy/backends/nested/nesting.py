"""What the engine-independent implementations share: nested problems, and ways into a view."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from onedpy.execution.implementation import Implementation, Step, dispatch
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME, Tag
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operand import Operand, Quantized, mapped
from onedpy.primitives.problem import Elementwise, Problem
from onedpy.primitives.views import NoView, View
from onedpy.runtime.device import Device

P = TypeVar("P", bound=Problem)


class Nesting(Implementation[Device, P]):
    """Takes every problem of its kind, and hands the work to the engine's other kernels."""

    name = "nested"
    is_generic = True

    def nest(self, problem: Problem, scratch: Scratchpad, name: str) -> list[Step]:
        """The steps of a nested problem. So that recordings stay native, Python comes last."""
        return dispatch(self.device, problem, scratch.nested(name), avoids_python=True)

    def book_for_other_shapes(self, name: str, desc: MemoryDesc, scratch: Scratchpad) -> None:
        """Book a copy that this shape does without, if a smaller one might have no views."""
        if any(map(_depends_on_sizes, self.declared.operands)):
            scratch.book(f"spare_{name}", desc.size)

    def read_as(
        self, view: View, tensor: Quantized, dtype: DataType, layout: Tag, scratch: Scratchpad
    ) -> tuple[Quantized, list[Step]]:
        """A view of an input, and the steps that first copy it to `layout` if there is no view.

        If its scales or zero points have no view either, the copy is dequantised to `dtype`.
        """
        name = tensor.data.name
        with contextlib.suppress(NoView):
            found = mapped(tensor, view)
            self.book_for_other_shapes(name, MemoryDesc(tensor.desc.dims, dtype), scratch)
            return found, []
        try:
            mapped((tensor.scales, tensor.zero_points), view)
            source, dtype = Quantized(tensor.data), tensor.dtype
        except NoView:
            source = tensor
        copy = Operand.book(scratch, name, MemoryDesc(tensor.desc.dims, dtype, layout))
        steps = self.nest(Elementwise(src=source, dst=Quantized(copy)), scratch, name)
        return mapped(
            replace(tensor, data=copy) if source.is_bare else Quantized(copy), view
        ), steps


class Viewing(Nesting[P]):
    """Writes to views of dst. If there are none, the result waits in scratch for its epilogue."""

    @abstractmethod
    def steps(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        """Raises NoView, before it books anything, if dst or a stage's operand has no view."""

    def result_type(self, problem: P) -> DataType:
        """The type in which the result waits."""
        return problem.arithmetic.exact_type if problem.epilogue else problem.dst.dtype

    def schedule(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        desc = MemoryDesc(problem.dst.desc.dims, self.result_type(problem))
        if not desc.is_empty:
            with contextlib.suppress(NoView):
                steps = self.steps(problem, scratch)
                self.book_for_other_shapes("result", desc, scratch)
                return steps
        result = Quantized(Operand.book(scratch, "result", desc))
        bare = replace(problem, dst=result, stages=(), dynamic=False)
        first = () if desc.is_empty else self.steps(bare, scratch)
        return [*first, *self.nest(epilogue_of(problem, result), scratch, "epilogue")]


def epilogue_of(problem: Problem, src: Quantized) -> Elementwise:
    """The problem's epilogue, as a pass over these values."""
    return Elementwise(src=src, dst=problem.dst, stages=problem.stages, dynamic=problem.dynamic)


def _depends_on_sizes(operand: Operand) -> bool:
    """Whether runtime dims decide which views it has: by its strides, its blocks or its groups."""
    desc = operand.desc
    if desc.is_any or not desc.is_runtime:
        return False
    runtime = (d for d, extent in enumerate(desc.dims) if extent == RUNTIME)
    return not desc.tag or any(desc.axes[d].blocks or operand.group(d) > 1 for d in runtime)
