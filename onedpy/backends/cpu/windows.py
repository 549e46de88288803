"""The compiled pooling, LRN, resampling and depthwise convolution: layouts and tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from onedpy.backends.cpu import reorder
from onedpy.backends.cpu.kernels.tensor import LANES, Access, Fields
from onedpy.backends.cpu.kernels.windows import Run, WindowKernel, emit_windows
from onedpy.backends.cpu.reference_windows import ReferenceWindows
from onedpy.backends.cpu.rows import CompiledReduction
from onedpy.backends.cpu.steps import (
    TASK_ELEMENTS,
    Compiled,
    P,
    Parallel,
    by_stride,
    partition,
    useful_threads,
)
from onedpy.execution.implementation import Step, require
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import along
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.primitives.taps import Sliding
from onedpy.primitives.windows import CHANNELS, Filtering, Windows, preferred_layout
from onedpy.runtime.device import Device
from onedpy.symbolic import largest, smallest

MAX_RUN = 8
MAX_UNROLLED_TAPS = 16
TASK_TAPS = 4 * TASK_ELEMENTS
"""A task has about so many taps, over all its outputs."""


class ChannelsLast(Compiled[P]):
    def layout(self, operand: Operand) -> MemoryDesc:
        return preferred_layout(operand)


class CompiledWindows(ChannelsLast[Windows]):
    def schedule(self, problem: Windows, scratch: Scratchpad) -> Sequence[Step]:
        # A reduction shares a window among lanes and threads, which pays where there is only one.
        if (declared := self.declared.as_reduction()) and (reduction := problem.as_reduction()):
            kind: Any = next(k for k in _REDUCTIONS if k.isa == self.isa)
            return list(kind(self.device, declared).schedule(reduction, scratch))
        return _steps(self.isa, problem.with_scales_last(), scratch)


class DepthwiseConvolution(ChannelsLast[Convolution]):
    def __init__(self, device: Device, problem: Convolution) -> None:
        require(problem.is_depthwise, "it is not depthwise")
        super().__init__(device, problem)

    def schedule(self, problem: Convolution, scratch: Scratchpad) -> Sequence[Step]:
        return _steps(self.isa, Filtering.of(problem), scratch)


def _steps(isa: Isa, problem: Windows, scratch: Scratchpad) -> list[Step]:
    """The kernel, and a reorder for each tensor whose layout has no whole vectors of lanes."""
    lane_dim, before, after = problem.lane_dim, list[Step](), list[Step]()

    def staged(tensor: Quantized, dim: int) -> Quantized:
        if not _is_scattered(tensor.data, dim):
            return tensor
        copy = Operand.book(scratch, tensor.data.name, along(dim, tensor.desc.dims, tensor.dtype))
        before.extend(
            reorder.steps(isa, Elementwise(src=Quantized(tensor.data), dst=Quantized(copy)))
        )
        return replace(tensor, data=copy)

    weights = problem.weights and staged(problem.weights, 0)
    problem = replace(problem, src=staged(problem.src, lane_dim), weights=weights)
    dst = problem.dst.data
    if problem.dynamic or dst.desc.is_padded or dst.dtype.bits < 8 or _is_scattered(dst, lane_dim):
        problem, rest = problem.through_rows(scratch)
        after = reorder.steps(isa, rest)
    return [*before, _kernel(isa, problem, lane_dim), *after]


def _is_scattered(operand: Operand, dim: int) -> bool:
    return Fields().tensor(operand, dim).access is Access.SCATTERED


def _kernel(isa: Isa, problem: Windows, lane_dim: int) -> Step:
    dims, total_type, fields = problem.dst.desc.dims, problem.total_type, Fields()
    for d, (extent, src_extent) in enumerate(zip(dims, problem.src.desc.dims, strict=True)):
        fields |= {f"extent{d}": extent, f"src_extent{d}": src_extent}
    taps = problem.window_size

    if problem.weights and problem.taps[CHANNELS]:
        src = _repeated(problem.src, problem.extents(CHANNELS).dst)
        problem = replace(problem, src=src, taps=(None, None, *problem.taps[CHANNELS + 1 :]))
    weights = fields.without_sizes(problem.weights, 0)
    bare = replace(fields.without_sizes(replace(problem, weights=None), lane_dim), weights=weights)
    order, has_tail = tuple(by_stride(problem.dst.desc)), dims[lane_dim] % LANES != 0
    run = _run(isa, problem, total_type)
    kernel = WindowKernel(isa, bare, total_type, order, lane_dim, has_tail, run)

    box, room = {}, ceil_div(TASK_TAPS, taps)
    for d in reversed(order):
        box[d] = round_up(smallest(dims[d], room), kernel.step(d))
        room = largest(room // box[d], 1)
    tasks, threads = partition(fields, dims, box), useful_threads(math.prod(dims) * taps, TASK_TAPS)
    return Parallel((emit_windows, kernel), tasks, threads, fields)


def _repeated(src: Quantized, times: int) -> Quantized:
    """src with each channel repeated, so that a channel of dst reads the one of its own number."""

    def repeat(operand: Any) -> Any:
        sizes = operand and map(operand.group, range(operand.desc.rank))
        groups = sizes and tuple(n * times if d == CHANNELS else n for d, n in enumerate(sizes))
        return operand and replace(operand, groups=groups)

    return Quantized(*map(repeat, (src.data, src.scales, src.zero_points)))


def _run(isa: Isa, problem: Windows, total_type: DataType) -> Run | None:
    """The totals get half of the registers."""
    if (dim := problem.run_dim) is None:
        return None
    window = cast("Sliding", problem.taps[dim])
    length = min(isa.registers * isa.lanes * 32 // (2 * LANES * total_type.bits), MAX_RUN)
    length = round_up(length, window.slide.stride if window.transposed else 1)
    fits = length <= LANES and window.slide.taps <= MAX_UNROLLED_TAPS
    return Run(dim, window, length) if fits else None


_REDUCTIONS = CompiledReduction.for_each_isa()

IMPLEMENTATIONS = {Windows.kind: (*CompiledWindows.for_each_isa(), ReferenceWindows)}
CONVOLUTIONS = tuple(
    type(kind.__name__, (kind,), {"name": f"depthwise_{kind.name}"})
    for kind in DepthwiseConvolution.for_each_isa()
)
