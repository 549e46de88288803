"""The generated reorder, which takes every problem."""

from __future__ import annotations

from collections.abc import Sequence

from onedpy.backends.codegen import dynamic
from onedpy.backends.codegen.device import KernelDevice
from onedpy.backends.codegen.elementwise import elementwise
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.plan import Plan, Step
from onedpy.primitives.problem import Reorder


class GenericReorder(Plan[KernelDevice, Reorder]):
    name = "generic"
    is_generic = True

    def schedule(self, problem: Reorder, scratch: Scratchpad) -> Sequence[Step]:
        scales = problem.dst.scales
        if not (problem.dynamic and scales):
            return elementwise(self.device, problem)
        if fused := dynamic.fused_rows(self.device, problem, scales):
            return [fused]
        first = dynamic.scales_only(self.device, problem, scales, scratch)
        return first + elementwise(self.device, problem)
