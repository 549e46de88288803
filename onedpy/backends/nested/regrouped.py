"""Problems that become a reorder, a norm or a matmul once their dims are split or merged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onedpy.backends.nested.nesting import Nesting, Viewing, epilogue_of
from onedpy.execution.implementation import Step
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Tag
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.composite import ChannelNorm, InnerProduct, Shuffle, order_of_terms
from onedpy.primitives.operand import Operand, Quantized, mapped
from onedpy.primitives.problem import Matmul
from onedpy.primitives.rows import ImageNorm
from onedpy.primitives.views import merge, split


class NestedShuffle(Viewing[Shuffle]):
    """A reorder, between views in which the channels are a matrix and its transpose."""

    def steps(self, problem: Shuffle, scratch: Scratchpad) -> Sequence[Step]:
        axis, groups, dims = problem.axis, problem.groups, problem.dst.desc.dims
        size, swapped = dims[axis] // groups, list(range(len(dims) + 1))
        swapped[axis : axis + 2] = axis + 1, axis
        dst, stages = mapped((problem.dst, problem.stages), split(axis, size, groups))

        def transposed(operand: Operand) -> Operand:
            return split(axis, groups, size)(operand).take(swapped)

        dtype, plain = problem.arithmetic.exact_type, Tag.plain(range(len(dims)))
        src, first = self.read_as(transposed, problem.src, dtype, plain, scratch)
        reorder = epilogue_of(replace(problem, dst=dst, stages=stages), src)
        return [*first, *self.nest(reorder, scratch, "reorder")]


class NestedChannelNorm(Viewing[ChannelNorm]):
    """A norm along the last dims of [N, groups, channels of a group, pixels]."""

    def result_type(self, problem: ChannelNorm) -> DataType:
        return problem.arithmetic.inexact.exact_type

    def steps(self, problem: ChannelNorm, scratch: Scratchpad) -> Sequence[Step]:
        dims, groups = problem.dst.desc.dims, problem.groups

        def by_group(operand: Operand) -> Operand:
            has_pixels = len(dims) > 2
            flatten = merge(range(2, len(dims)), dims) if has_pixels else split(1, dims[1], 1)
            return split(1, groups, dims[1] // groups)(flatten(operand))

        dst, stages = mapped((problem.dst, problem.stages), by_group)
        dtype, plain = self.result_type(problem), Tag.plain(range(len(dims)))
        src, first = self.read_as(by_group, problem.src, dtype, plain, scratch)
        norm = ImageNorm(
            src=src,
            dst=dst,
            stages=stages,
            dynamic=problem.dynamic,
            axes=(0, 2, 3) if problem.spans_batch else (2, 3),
            batch_invariant=problem.batch_invariant,
            eps=problem.eps,
        )
        return [*first, *self.nest(norm, scratch, "norm")]


class NestedInnerProduct(Nesting[InnerProduct]):
    """A matmul, after a copy of src in the order in which the weights hold the terms of a sum."""

    def schedule(self, problem: InnerProduct, scratch: Scratchpad) -> Sequence[Step]:
        order = order_of_terms(problem.weights.data)
        dtype, layout = problem.arithmetic.inexact.exact_type, Tag.plain([0, *order])

        def as_matrix(tensor: Quantized) -> tuple[Quantized, list[Step]]:
            dims = tensor.desc.dims
            if tensor.desc.is_empty:
                return Quantized(Operand(tensor.data.name, MemoryDesc((dims[0], 0), dtype))), []
            return self.read_as(merge(order, dims), tensor, dtype, layout, scratch)

        (src, first), (weights, second) = map(as_matrix, problem.inputs)
        matmul = Matmul(
            src=src,
            weights=mapped(weights, lambda operand: operand.mT),
            dst=problem.dst,
            stages=problem.stages,
            dynamic=problem.dynamic,
            attr=problem.attr,
        )
        return [*first, *second, *self.nest(matmul, scratch, "matmul")]
