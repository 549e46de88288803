"""A group norm or a batch norm with the channels last, whose vectors run across the groups."""

from __future__ import annotations

from dataclasses import replace

from onedpy.backends.cpu import reorder
from onedpy.backends.cpu.kernels import statistics
from onedpy.backends.cpu.kernels.walk import MAX_BLOCK_ROWS
from onedpy.backends.cpu.tiling import ABREAST_ELEMENTS, Tiling
from onedpy.execution.implementation import Step
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.epilogue import NormalizeStage
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Elementwise
from onedpy.primitives.rows import ImageNorm
from onedpy.primitives.views import split
from onedpy.symbolic import smallest


def steps(isa: Isa, problem: ImageNorm, view: Elementwise, scratch: Scratchpad) -> list[Step]:
    """Summarise pieces of each channel, merge those by group, and then normalise.

    `view` is `problem.interleaved`. A piece stays in the cache, so src is read from memory twice.
    """
    samples, groups, size, pixels = problem.src.desc.dims
    axis, dims = 0 if pixels == 1 else 2, list(view.src.desc.dims)
    tiling = Tiling(isa, view.src.desc, [axis], may_be_abreast=True)
    tiling.has_one_pass = True
    tiling.pieces[axis] = piece = ABREAST_ELEMENTS // smallest(dims[1], MAX_BLOCK_ROWS)
    dims[axis] = ceil_div(dims[axis], piece)
    desc = MemoryDesc(dims, "f32", "acb")
    moments = tuple(Operand.book(scratch, name, desc) for name in ("counts", "means", "squares"))
    bare = tiling.without_sizes(view.src), tiling.by_row(moments)
    summarize = tiling.step(moments, statistics.moments_of_pieces, *bare, axis)

    moments = tuple(map(split(1, groups, size), moments))
    desc = MemoryDesc([1 if 0 in problem.axes else samples, groups, 1, 1], "f32")
    results = tuple(Operand.book(scratch, name, desc) for name in ("mean", "variance"))
    tiling = Tiling(isa, moments[0].desc, problem.axes, may_be_abreast=True)
    tiling.fields["length"] = problem.length
    bare = tiling.without_sizes(moments), tiling.by_row(results)
    merge = tiling.step(results, statistics.merged_moments, *bare)

    mean, variance = (replace(each.take(range(3)), groups=(1, size, 1)) for each in results)
    normalize = NormalizeStage(mean, variance, problem.eps, is_per_channel=True)
    last = replace(view, stages=(normalize, *view.stages))
    return [summarize, merge, *reorder.with_factors(isa, last, scratch)]
