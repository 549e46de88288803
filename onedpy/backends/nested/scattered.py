"""A scatter with dynamic scales, on any engine: the rows are quantised, and then moved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onedpy.execution.implementation import Implementation, Step, dispatch, require
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.indexing import Scatter
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.runtime.device import Device


class QuantizingScatter(Implementation[Device, Scatter]):
    """Takes a scatter with dynamic scales, which an engine's other scatters may then decline."""

    name = "quantizing"
    is_generic = True

    def __init__(self, device: Device, declared: Scatter) -> None:
        require(declared.dynamic, "dst has no dynamic scales")
        super().__init__(device, declared)

    def schedule(self, problem: Scatter, scratch: Scratchpad) -> Sequence[Step]:
        rows = problem.src.desc.dims[:-1]

        def staged(output: Operand) -> Operand:
            desc = MemoryDesc([*rows, output.dims[-1]], output.dtype)
            return replace(Operand.book(scratch, output.name, desc), groups=output.groups)

        data, scales, *zero_points = map(staged, problem.outputs)
        dst = replace(
            problem.dst, data=data, scales=scales, zero_points=next(iter(zero_points), None)
        )
        first = Elementwise(src=problem.src, dst=dst, stages=problem.stages, dynamic=True)
        steps = dispatch(self.device, first, scratch.nested("quantize"))
        for new, output in zip(dst.operands, problem.outputs, strict=True):
            src, to = (Quantized(Operand(o.name, o.desc)) for o in (new, output))
            move = replace(problem, src=src, dst=to, stages=(), dynamic=False)
            steps += dispatch(self.device, move, scratch.nested(output.name))
        return steps
