"""The compiled reorder: which way a problem is vectorised, and how it is cut into tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onedpy.backends.cpu.kernels.dynamic_scales import DynamicScalesKernel, emit_dynamic_scales
from onedpy.backends.cpu.kernels.reorder import TILE, ReorderKernel, emit_reorder
from onedpy.backends.cpu.kernels.tensor import LANES, READ_AHEAD, Access, Fields, Tensor, as_words
from onedpy.backends.cpu.steps import (
    NONTEMPORAL_BYTES,
    TASK_ELEMENTS,
    Compiled,
    Parallel,
    by_stride,
    partition,
    tasks_share_no_byte,
    useful_threads,
)
from onedpy.execution.implementation import Step, require
from onedpy.jit.code import F32, I32, I64, Type
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Elementwise


class CompiledReorder(Compiled[Elementwise]):
    def schedule(self, problem: Elementwise, scratch: Scratchpad) -> Sequence[Step]:
        return with_factors(self.isa, problem, scratch)


def with_factors(isa: Isa, problem: Elementwise, scratch: Scratchpad) -> list[Step]:
    """`steps`, after others that take the root of each channel's variance, if it has one."""
    norm, first = next(iter(problem.stages), None), []
    if not (isinstance(norm, epilogue.NormalizeStage) and norm.is_per_channel and norm.mean):
        return steps(isa, problem)

    def by_channel(name: str, operand: Operand, *stages: epilogue.Stage) -> Operand:
        dims = [n if d == 1 else operand.dims[d] for d, n in enumerate(problem.dst.desc.dims)]
        booked = Operand.book(scratch, name, MemoryDesc(dims, "f32"))
        src, dst = (Quantized(each.take([0, 1])) for each in (operand, booked))
        first.extend(steps(isa, Elementwise(src=src, dst=dst, stages=stages)))
        return booked

    mean = by_channel("channel_means", norm.mean) if norm.mean.groups else norm.mean
    factors = by_channel("factors", norm.variance, epilogue.EltwiseStage("rsqrt", norm.eps))
    normalize = epilogue.BinaryStage("sub", mean), epilogue.BinaryStage("mul", factors)
    return first + steps(isa, replace(problem, stages=(*normalize, *problem.stages[1:])))


def steps(isa: Isa, problem: Elementwise) -> list[Step]:
    require(not problem.correction, "it corrects a matmul's sums")
    if problem.dynamic:
        return [_scales_step(isa, problem), _reorder_step(isa, problem)]
    return [_reorder_step(isa, _as_word_copy(problem) or problem)]


def _as_word_copy(problem: Elementwise) -> Elementwise | None:
    """The problem as a copy of 32-bit words, if it packs weights whose words src holds intact."""
    desc = problem.dst.desc
    axis, per_word = by_stride(desc)[-1], 32 // desc.dtype.bits
    is_whole = desc.dims[axis] % per_word == desc.padded_dims[axis] % per_word == 0
    if not (problem.is_copy and is_whole and desc.axes[axis].blocks[:1] == ((per_word, 1),)):
        return None
    src, dst = as_words(problem.src.data, axis), as_words(problem.dst.data, axis)
    if problem.offsets or not (src and dst):
        return None
    return Elementwise(src=Quantized(src), dst=Quantized(dst))


def _reorder_step(isa: Isa, problem: Elementwise) -> Step:
    src, desc, fields = problem.src.desc, problem.dst.desc, _fields(problem)
    require(not (problem.offsets and desc.is_padded), "experts write to a padded dst")
    order, source, target = _orient(problem, fields)
    *_, p, q = order

    is_transposed = source.along != q
    # In column order, a transposed src is read sequentially.
    is_column_order = is_transposed and not src.axes[p].blocks
    ends = (*desc.padded_dims, 1)[: len(order)]
    if is_column_order:
        rows, columns, span, ahead = TASK_ELEMENTS // TILE, TILE, TILE, (TILE, 0)
    elif is_transposed or src.axes[q].blocks or desc.axes[q].blocks or target.dtype != desc.dtype:
        rows, columns, span, ahead = TILE, TASK_ELEMENTS // TILE, TILE, (0, TILE)
    else:
        columns = span = min(round_up(ends[q], LANES), TASK_ELEMENTS)
        rows, ahead = round_up(TASK_ELEMENTS // columns, 2), (0, READ_AHEAD)
    tasks = partition(fields, ends, {p: rows, q: columns})
    fields |= {f"padded{d}": end for d, end in enumerate(ends)}
    fields.update(span=span, ahead_rows=ahead[0], ahead_columns=ahead[1])
    fields.update(is_nontemporal=desc.size >= NONTEMPORAL_BYTES)

    kernel = ReorderKernel(
        isa,
        source,
        target,
        desc.dtype,
        _compute_type(problem),
        fields.stages((*epilogue.dequantization(problem.src), *problem.epilogue), q),
        order,
        is_column_order,
        may_be_padded=(desc.strides is None or desc.is_padded) and not problem.offsets,
        offsets=fields.optional(problem.offsets),
    )
    thread_count = (
        useful_threads(math.prod(ends), TASK_ELEMENTS) if tasks_share_no_byte(desc) else 1
    )
    return Parallel((emit_reorder, kernel), tasks, thread_count, fields)


def _orient(problem: Elementwise, fields: Fields) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """The axes, ending with those of the rows and the columns, and how src and dst are accessed."""
    src, desc = problem.src.data, problem.dst.desc
    padded = desc.padded_dims
    whole = MemoryDesc.from_axes(padded, desc.dtype, desc.axes, padded_dims=padded)
    dst = Operand(problem.dst.data.name, whole)
    # A 1-D tensor is treated as a single row, along a dummy axis that no operand has.
    *outer, p, q = by_stride(desc) if desc.rank > 1 else (1, 0)
    target = fields.tensor(dst, q, "target")
    if desc.rank > 1 and desc.dtype.bits < 32 and desc.axes[q].blocks:
        # In packed weights, neighbours along one axis make a word, and words run along another.
        words = as_words(dst, q)
        if words and (view := fields.tensor(words, p, "words")).access is Access.CONTIGUOUS:
            p, q, target = q, p, view
    source, fastest = fields.tensor(src, q), by_stride(src.desc)[-1]
    is_across = source.access is Access.SCATTERED and fastest != q
    if is_across and (fastest == p or target.dtype is desc.dtype):
        outer, p = [d for d in (*outer, p) if d != fastest], fastest
        source = fields.tensor(src, p)
    return (*outer, p, q), source, target


def _scales_step(isa: Isa, problem: Elementwise) -> Step:
    src, scales, fields = problem.src.data, problem.dst.scales, _fields(problem)
    assert scales
    zero_points = problem.dst.zero_points
    require(not scales.desc.is_padded, "the dynamic scales are padded")
    along = by_stride(src.desc)[-1]
    groups = scales.group_extents(src.dims)
    fields |= {f"group{d}": group for d, group in enumerate(groups)}
    kernel = DynamicScalesKernel(
        isa,
        fields.tensor(src, along),
        fields.stages((*epilogue.dequantization(problem.src), *problem.stages), along),
        fields.tensor(Operand(scales.name, scales.desc), along),
        fields.optional(zero_points and Operand(zero_points.name, zero_points.desc), along),
        problem.dynamic_range,
        is_per_lane=groups[along] == 1,
        offsets=fields.optional(problem.offsets),
    )
    run = round_up(ceil_div(TASK_ELEMENTS, math.prod(groups)), LANES)
    tasks = partition(fields, scales.dims, {along: run})
    thread_count = useful_threads(math.prod(src.dims), TASK_ELEMENTS)
    return Parallel((emit_dynamic_scales, kernel), tasks, thread_count, fields)


def _fields(problem: Elementwise) -> Fields:
    fields = Fields({f"extent{d}": n for d, n in enumerate((*problem.dst.desc.dims, 1))})
    fields["experts"] = problem.offsets.dims[0] if problem.offsets else 0
    return fields


def _compute_type(problem: Elementwise) -> Type | None:
    if problem.is_copy:
        return None
    if problem.arithmetic is not Arithmetic.INTEGER:
        return F32
    return I64 if problem.src.zero_points or problem.dst.zero_points else I32
