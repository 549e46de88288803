"""The compiled row primitives: which kernels a problem needs, and the numbers that they read."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from onedpy.backends.cpu import image_norm, reorder
from onedpy.backends.cpu.kernels import indexed, statistics, top_k
from onedpy.backends.cpu.kernels.tensor import LANES
from onedpy.backends.cpu.kernels.walk import MAX_BLOCK_ROWS
from onedpy.backends.cpu.steps import (
    TASK_ELEMENTS,
    Compiled,
    P,
)
from onedpy.backends.cpu.tiling import ABREAST_ELEMENTS, ABREAST_ROWS, LENGTHWISE_ELEMENTS, Tiling
from onedpy.execution.implementation import Step, require
from onedpy.jit.code import CACHE_LINE
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME, Tag, ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.heads import Rotary
from onedpy.primitives.indexing import Gather, Scatter, TopK
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Arithmetic
from onedpy.primitives.rows import ImageNorm, Norm, Reduction, Softmax
from onedpy.symbolic import largest, smallest

ABREAST_PIECE = 256  # A reduction cuts rows that lie abreast into pieces of at least this length.
MAX_PIECES = 64
SHORTEST_CHUNK = 256  # Top-k cuts a row into chunks of at least this length.


class CompiledRows(Compiled[P]):
    """A row kernel, and then a reorder if dst has padding, or scales that it cannot find."""

    finds_scales: ClassVar[bool] = True

    def schedule(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        if problem.dst.desc.is_padded or (problem.dynamic and not self.has_own_scales(problem)):
            problem, rest = problem.through_rows(scratch)
            return [*self.steps(problem, scratch), *reorder.steps(self.isa, rest)]
        return self.steps(problem, scratch)

    @abstractmethod
    def steps(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        """The steps for a dst that the kernel can write."""

    def tiling(self, problem: P) -> Tiling:
        return Tiling(self.isa, problem.dst.desc, [problem.dst.desc.rank - 1])

    def has_own_scales(self, problem: P) -> bool:
        """Whether each group of the dynamic scales is a row, or whole vectors of one row."""
        scales, tiling = problem.dst.scales, self.tiling(problem)
        if not (self.finds_scales and scales) or scales.desc.is_padded or tiling.is_abreast:
            return False
        groups, along = scales.group_extents(problem.dst.desc.dims), tiling.walk.along
        is_whole = not scales.varies(along) or groups[along] % LANES == 0
        return is_whole and math.prod(groups) == groups[along]

    def tiling_with_groups(self, problem: P) -> Tiling:
        tiling = self.tiling(problem)
        if problem.dynamic and (scales := problem.dst.scales):
            tiling.fields["group"] = scales.group_extents(problem.dst.desc.dims)[tiling.walk.along]
        return tiling


class CompiledNorm(CompiledRows[Norm]):
    def schedule(self, problem: Norm, scratch: Scratchpad) -> Sequence[Step]:
        # One pixel has its channels last in any layout, where a larger image may book no scratch.
        is_dot = self.declared.src.desc.dims[-1] == RUNTIME and problem.src.desc.dims[-1] == 1
        if isinstance(problem, ImageNorm) and not is_dot and (view := problem.interleaved):
            return image_norm.steps(self.isa, problem, view, scratch)
        return super().schedule(problem, scratch)

    def tiling(self, problem: Norm) -> Tiling:
        return Tiling.of_rows(self.isa, problem, problem.src.data, problem.operands)

    def steps(self, problem: Norm, scratch: Scratchpad) -> Sequence[Step]:
        sums, tiling = problem.residual_dst, self.tiling_with_groups(problem)
        require(not (sums and sums.desc.is_padded), "residual_dst is padded")
        return [tiling.step(problem.outputs, statistics.norm, tiling.without_sizes(problem))]


class CompiledSoftmax(CompiledRows[Softmax]):
    def tiling(self, problem: Softmax) -> Tiling:
        return Tiling.of_rows(self.isa, problem, problem.src.data, problem.operands)

    def steps(self, problem: Softmax, scratch: Scratchpad) -> Sequence[Step]:
        tiling, powers = self.tiling_with_groups(problem), None
        uses_dst = self._keeps_powers_in_dst(problem, tiling)
        if not problem.log:
            size = 4 * self._room(problem, tiling, uses_dst) + CACHE_LINE
            tiling.fields["thread_bytes"] = size
            powers = scratch.book("powers", tiling.threads * size)
        kernel = statistics.softmax, tiling.without_sizes(problem), not (uses_dst or problem.log)
        return [tiling.step(problem.outputs, *kernel, scratch=powers)]

    @staticmethod
    def _room(problem: Softmax, tiling: Tiling, uses_dst: bool) -> int:
        """A bound on a block's elements. Unlike their number, it never shrinks as a dim grows."""
        length = LENGTHWISE_ELEMENTS if uses_dst else problem.length
        lengthwise = LENGTHWISE_ELEMENTS + round_up(length, LANES)
        if not tiling.is_abreast:
            return lengthwise
        rows = smallest(round_up(problem.count, LANES), ABREAST_ROWS)
        abreast = smallest(ABREAST_ELEMENTS + rows * length, MAX_BLOCK_ROWS * length)
        return largest(abreast, lengthwise)

    @staticmethod
    def _keeps_powers_in_dst(problem: Softmax, tiling: Tiling) -> bool:
        """A third copy of a long row would crowd the cache. A stage's operand may be dst."""
        dst = problem.dst.desc
        if dst.dtype is not DataType.f32 or epilogue.operands(problem.stages) or tiling.is_abreast:
            return False
        return problem.length > LENGTHWISE_ELEMENTS and not tiling.bypasses_caches(dst)


class CompiledReduction(CompiledRows[Reduction]):
    """Long rows are cut into pieces, which threads share and which bound the rounding error."""

    finds_scales = False

    def steps(self, problem: Reduction, scratch: Scratchpad) -> Sequence[Step]:
        tiling = Tiling.of_rows(self.isa, problem, problem.src.data, problem.operands)
        tiling.has_one_pass = True
        is_large = problem.count * problem.length > TASK_ELEMENTS
        most = smallest(problem.length // ABREAST_PIECE, MAX_PIECES) if is_large else 0
        dtype = DataType.s64 if problem.arithmetic is Arithmetic.INTEGER else DataType.f32
        wanted = most if tiling.is_abreast else smallest(problem.length // TASK_ELEMENTS, most)
        # Runtime dims may turn the walk, and the scratch must not shrink as they grow.
        booked = most if self.declared.src.desc.is_runtime else wanted
        name = scratch.book("partials", dtype.nbytes(booked * problem.count))
        if wanted < 2:
            return [tiling.step(problem.outputs, statistics.reduction, self._bare(tiling, problem))]
        return self._in_pieces(problem, tiling, wanted, name, dtype)

    def _in_pieces(
        self, problem: Reduction, tiling: Tiling, wanted: int, name: str, dtype: DataType
    ) -> Sequence[Step]:
        """One step leaves the pieces' totals in the booking `name`, and another joins them."""
        walk, extents = tiling.walk, tiling.extents
        longest = max(walk.axes, key=extents.__getitem__)
        axis = next((d for d in walk.axes if extents[d] >= wanted), longest)
        piece = round_up(ceil_div(extents[axis], wanted), LANES if axis == walk.along else 1)
        tiling.pieces[axis], dims = piece, list(problem.dst.desc.dims)
        dims[axis] = ceil_div(extents[axis], piece)
        order = Tag.plain([axis, *(d for d in walk.order[1:] if d != axis)])
        partials = Operand(name, MemoryDesc(dims, dtype, order))
        bare = self._bare(tiling, problem), tiling.by_row(partials)
        first = tiling.step([partials], statistics.reduction_of_pieces, *bare, axis)

        others = (operand for operand in problem.operands if operand not in problem.src.operands)
        tiling = Tiling.of_rows(self.isa, problem, partials, others)
        tiling.fields["length"] = problem.length
        bare = self._bare(tiling, problem), tiling.without_sizes(partials)
        return [first, tiling.step(problem.outputs, statistics.reduction, *bare)]

    @staticmethod
    def _bare(tiling: Tiling, problem: Reduction) -> Reduction:
        bare: Reduction = replace(tiling.by_row(problem), src=tiling.without_sizes(problem.src))
        return bare


class CompiledGather(CompiledRows[Gather]):
    def steps(self, problem: Gather, scratch: Scratchpad) -> Sequence[Step]:
        tiling = self.tiling_with_groups(problem)
        tiling.fields.update(table_rows=problem.src.desc.dims[-2], choices=problem.indices.dims[1])
        kernel = indexed.gather_bits if problem.is_copy else indexed.gather
        return [tiling.step(problem.outputs, kernel, tiling.without_sizes(problem))]


class CompiledScatter(CompiledRows[Scatter]):
    def schedule(self, problem: Scatter, scratch: Scratchpad) -> Sequence[Step]:
        require(
            not problem.dynamic or self.has_own_scales(problem),
            "its scales' groups cut across vectors",
        )
        return self.steps(problem, scratch)

    def tiling(self, problem: Scatter) -> Tiling:
        return Tiling(self.isa, problem.src.desc, [problem.src.desc.rank - 1])

    def steps(self, problem: Scatter, scratch: Scratchpad) -> Sequence[Step]:
        tiling = self.tiling_with_groups(problem)
        tiling.fields["table_rows"] = problem.dst.desc.dims[-2]
        kernel = indexed.scatter, tiling.without_sizes(problem)
        return [tiling.step(problem.outputs, *kernel, in_order=problem.in_order)]


class CompiledRotary(CompiledRows[Rotary]):
    finds_scales = False

    def steps(self, problem: Rotary, scratch: Scratchpad) -> Sequence[Step]:
        tiling = self.tiling(problem)
        rows = problem.cos.dims[-2] if problem.positions else 0
        tiling.fields.update(pairs=problem.pairs, table_rows=rows)
        is_aligned = problem.pairs % LANES == 0 and not problem.interleaved
        bare = tiling.without_sizes(problem, is_aligned=is_aligned)
        return [tiling.step(problem.outputs, indexed.rotary, bare)]


class CompiledTopK(CompiledRows[TopK]):
    finds_scales = False

    def tiling(self, problem: TopK) -> Tiling:
        return Tiling(self.isa, problem.src.desc, [problem.src.desc.rank - 1])

    def steps(self, problem: TopK, scratch: Scratchpad) -> Sequence[Step]:
        is_wide = problem.arithmetic is Arithmetic.INTEGER and problem.src.zero_points
        require(not is_wide, "integers less their zero points may need more than 32 bits")
        tiling, length = self.tiling(problem), problem.src.desc.dims[-1]
        chunk = round_up(ceil_div(length, top_k.MAX_CHUNKS), SHORTEST_CHUNK)
        tiling.fields.update(k=problem.dst.desc.dims[-1], chunk=chunk)
        return [tiling.step(problem.outputs, top_k.top_k, tiling.without_sizes(problem))]


IMPLEMENTATIONS: dict[str, type[CompiledRows[Any]]] = {
    Norm.kind: CompiledNorm,
    Softmax.kind: CompiledSoftmax,
    Reduction.kind: CompiledReduction,
    Gather.kind: CompiledGather,
    Scatter.kind: CompiledScatter,
    Rotary.kind: CompiledRotary,
    TopK.kind: CompiledTopK,
}
