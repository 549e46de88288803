"""Packing a convolution's weights as it runs, unless they were prepacked."""

from __future__ import annotations

import math
from dataclasses import replace

from onedpy.backends.cpu import reorder
from onedpy.backends.cpu.kernels.panels import PANEL, packed_filters
from onedpy.execution.implementation import Step
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Axis, Factor
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.filters import Convolution
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise

MANY_WEIGHTS = 1 << 14  # Fewer are packed in less time than a further launch would save.


def packed_weights(
    isa: Isa, problem: Convolution, scratch: Scratchpad
) -> tuple[Quantized, list[Step]]:
    """The weights as the kernel reads them, and any reorders that make them so.

    Float arithmetic has them dequantised, unless the epilogue does all of that.
    """
    weights, steps = problem.weights, list[Step]()
    dims, is_stored = weights.desc.dims, problem.is_integer or weights.is_bare
    is_row_major = weights.desc == MemoryDesc(dims, weights.dtype)
    is_large = problem.window.taps > 1 and math.prod(dims) >= MANY_WEIGHTS
    if is_row_major and is_large and weights.dtype.bits >= 8:
        panels = Operand.book(scratch, "panels", packed_filters(dims, weights.dtype, per_word=1))
        steps += reorder.steps(isa, _transposition(weights.data, panels))
        weights = replace(weights, data=panels)

    desc = packed_filters(dims, weights.dtype if is_stored else DataType.f32)
    if is_stored and weights.desc == desc:
        return weights, steps
    packed = Quantized(Operand.book(scratch, "weights", desc))
    source = Quantized(weights.data) if is_stored else weights
    steps += reorder.steps(isa, Elementwise(src=source, dst=packed))
    return replace(weights, data=packed.data) if is_stored else packed, steps


def _transposition(weights: Operand, panels: Operand) -> Elementwise:
    """The copy of row-major weights into panels, with each filter as one row of a matrix.

    A reorder transposes along one dim, and a kernel's last dim alone is too short to fill a vector.
    """
    (outputs, inputs, *kernel), desc = weights.dims, panels.desc
    taps = Factor(math.prod(kernel), inputs * PANEL)
    dims = outputs, inputs * taps.size
    rows = Operand(weights.name, MemoryDesc(dims, weights.dtype))
    columns = MemoryDesc.from_axes(dims, desc.dtype, [desc.axes[0], Axis(PANEL, (taps,))])
    return Elementwise(src=Quantized(rows), dst=Quantized(Operand(panels.name, columns)))
