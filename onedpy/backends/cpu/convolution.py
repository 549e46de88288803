"""The compiled convolution: an implicit GEMM on the matmul's microkernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any

from onedpy.backends.cpu import reorder
from onedpy.backends.cpu.convolution_tasks import PixelGrid
from onedpy.backends.cpu.convolution_weights import packed_weights
from onedpy.backends.cpu.kernels.convolution.centre import Centring, emit_centre
from onedpy.backends.cpu.kernels.convolution.epilogue import PixelEpilogue, emit_epilogue
from onedpy.backends.cpu.kernels.convolution.sweep import Sliding
from onedpy.backends.cpu.kernels.convolution.task import Centres, Task, emit_task
from onedpy.backends.cpu.kernels.convolution.unfold import WindowPacking, emit_unfold
from onedpy.backends.cpu.kernels.microkernel import Microkernel, emit_microkernel
from onedpy.backends.cpu.kernels.panels import PANEL_BYTES, packed_filters
from onedpy.backends.cpu.kernels.rows import TOTALS_PITCH, EpilogueKernel, epilogue_element
from onedpy.backends.cpu.kernels.tensor import LANES, Access, Fields
from onedpy.backends.cpu.kernels.weights import Decoder, emit_expand
from onedpy.backends.cpu.matmul import with_plain_rows
from onedpy.backends.cpu.reference_convolution import ReferenceConvolution
from onedpy.backends.cpu.steps import Compiled, Parallel, Recipe
from onedpy.execution.implementation import Step, require
from onedpy.jit.code import F64, Type
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import channels_last
from onedpy.primitives.operand import Operand, Quantized, mapped
from onedpy.primitives.problem import Elementwise, Problem
from onedpy.runtime.device import Device

LARGEST_DIFFERENCE = 255  # No byte of src is further than this from the blank pixel's.


class CompiledConvolution(Compiled[Convolution]):
    def __init__(self, device: Device, problem: Convolution) -> None:
        super().__init__(device, problem)
        if problem.is_integer:
            src, weights = problem.src.zero_points, problem.weights.zero_points
            require(not src or _varies_only(src, 1), "src's zero points change between pixels")
            require(not weights or _varies_only(weights, 0), "zero points change within a filter")
            largest = problem.k * LARGEST_DIFFERENCE * _largest_decoded(problem.weights.dtype)
            require(largest < 2**31, "a sum of so many integers might overflow 32 bits")

    def layout(self, operand: Operand) -> MemoryDesc:
        if operand.name == "weights":
            return packed_filters(operand.dims, operand.dtype)
        return channels_last(operand.dims, operand.dtype)

    def schedule(self, problem: Convolution, scratch: Scratchpad) -> Sequence[Step]:
        weights, packing = packed_weights(self.isa, problem, scratch)
        before, images, after = self._images(problem, scratch)
        shared = frozenset(o.name for o in self.declared.operands if _varies_only(o, 1))
        builder = ConvolutionBuilder(self.isa, problem, images, weights, shared)
        return [*packing, *before, builder.step(scratch), *after]

    def _images(
        self, problem: Convolution, scratch: Scratchpad
    ) -> tuple[list[Step], Problem, list[Step]]:
        """src, the stages and dst as [N, *spatial, C], with any reorders that put channels last."""
        permuted = methodcaller("take", [0, *range(2, problem.src.desc.rank), 1])
        src, dst, stages = mapped((problem.src, problem.dst, problem.stages), permuted)
        images = Problem(src=src, dst=dst, stages=stages, dynamic=problem.dynamic)
        if images.writes_rows or all(o.has_plain_rows for o in epilogue.operands(stages)):
            return with_plain_rows(self.isa, images, scratch)
        # A residual that is laid out as dst is can be read in vectors only by the last reorder.
        sums = Quantized(Operand.book(scratch, "dst", MemoryDesc(dst.desc.dims, DataType.f32)))
        before, product, _ = with_plain_rows(self.isa, Problem(src=src, dst=sums), scratch)
        rest = Elementwise(src=sums, dst=dst, stages=images.stages, dynamic=images.dynamic)
        return before, product, reorder.steps(self.isa, rest)


def _largest_decoded(weights: DataType) -> float:
    """A bound on the magnitude of a weight in a step. The decoder makes s4 unsigned."""
    return (DataType.u4 if weights.bits == 4 else weights).magnitude


def _varies_only(operand: Operand, axis: int) -> bool:
    """Whether an operand is the same along every other axis."""
    return not any(operand.varies(d) for d in range(operand.desc.rank) if d != axis)


class ConvolutionBuilder:
    """Collects the routines of one convolution, and the numbers that they read.

    `images` and `weights` stand in for the problem's own tensors. `shared` names the operands that
    are the same for every pixel, whatever the runtime dims.
    """

    def __init__(
        self,
        isa: Isa,
        problem: Convolution,
        images: Problem,
        weights: Quantized,
        shared: frozenset[str],
    ) -> None:
        self.isa, self.problem, self.images, self.weights = isa, problem, images, weights
        self.shared = shared
        tap_length = round_up(problem.group_inputs, 32 // weights.dtype.bits)
        self.fields = Fields(
            groups=problem.groups,
            group_outputs=problem.group_outputs,
            channels=problem.group_inputs,
            tap_length=tap_length,
            K=problem.window.taps * tap_length,
        )
        self.sliding = Sliding.of(problem, self.fields)
        self.decoder = self._decoder()

    def _decoder(self) -> Decoder:
        """Where a step needs another signedness, src is given it, so the weights need no pass."""
        isa, src, weights = self.isa, self.images.src.dtype, self.weights.dtype
        if not self.problem.is_integer:
            return Decoder(Microkernel(isa, is_integer=False), weights)
        kinds = (Microkernel.for_integers(isa, t, weights) for t in (src, DataType.u8, DataType.s8))
        return min((Decoder(kind, weights) for kind in kinds), key=lambda d: abs(d.shift))

    def step(self, scratch: Scratchpad) -> Step:
        decoder, unfolding = self.decoder, self._unfolding()
        callees: dict[str, Recipe] = {
            "unfold": (emit_unfold, unfolding),
            "microkernel": (emit_microkernel, replace(decoder.microkernel, is_strided=True)),
        }
        if not decoder.is_identity:
            callees["expand"] = emit_expand, decoder
        centres = self._centres(unfolding)
        if centres is not Centres.ALWAYS:
            source = decoder.microkernel.element
            callees["epilogue"] = self._epilogue(source, PANEL_BYTES, unfolding.has_blank_row)
        if centres is not Centres.NEVER:
            weights: Any = self.fields.without_sizes(self.weights, 0, is_aligned=False)
            callees["centre"] = emit_centre, Centring(unfolding, weights.data, weights.zero_points)
            callees["centred_epilogue"] = self._epilogue(F64, TOTALS_PITCH, False)

        names = (tensor.data.name for tensor in (self.images.src, self.weights, self.images.dst))
        task = Task(self.sliding, decoder, unfolding.has_blank_row, centres, *names)
        grid = PixelGrid(self.problem, task, self.fields)
        grid.plan_accesses(self.images, may_read_in_place=self._may_read_in_place(unfolding))
        memory = scratch.book("threads", grid.threads * grid.lay_out_buffers())
        return Parallel((emit_task, task), grid.tasks, grid.threads, self.fields, callees, memory)

    def _unfolding(self) -> WindowPacking:
        problem, src, fields = self.problem, self.images.src, self.fields
        # A run of taps goes on from one pixel's channels to the next's, even if each has just one.
        data = replace(fields.tensor(src.data), access=Access.CONTIGUOUS)
        quantized = self._without_sizes(src)
        if problem.is_integer:
            has_row_sums = bool(self.weights.zero_points or self.decoder.shift)
            unfolding = WindowPacking(
                self.sliding, self.decoder, data, (), quantized.zero_points, has_row_sums
            )
        else:
            stages = epilogue.dequantization(quantized)
            unfolding = WindowPacking(self.sliding, self.decoder, data, stages)

        channels, tap_length = problem.group_inputs, fields["tap_length"]
        is_few = channels < tap_length <= LANES // 2
        is_uniform = problem.is_integer or all(_varies_only(o, 0) for o in src.operands[1:])
        distances = fields[f"reach{self.sliding.rank - 1}"], src.desc.axes[-2].stride
        is_adjacent = distances == (1, channels) and (is_few or channels == tap_length)
        fields["has_runs"] = int(is_uniform and is_adjacent)
        is_copy = unfolding.keeps_bits and channels == tap_length
        is_narrow = problem.groups > 1 and is_copy and channels < unfolding.lanes
        return replace(unfolding, few_channels=channels * is_few, narrow_group=channels * is_narrow)

    def _may_read_in_place(self, unfolding: WindowPacking) -> bool:
        """Whether a row is just what one pixel of src holds."""
        problem = self.problem
        is_one_pixel = problem.window.is_pointwise and problem.groups == 1
        is_ready = unfolding.keeps_bits and problem.group_inputs == self.fields["tap_length"]
        return is_one_pixel and is_ready and not unfolding.has_row_sums

    def _centres(self, unfolding: WindowPacking) -> Centres:
        if unfolding.has_row_sums:
            return Centres.ALWAYS
        if not unfolding.zero_points:
            return Centres.NEVER
        own, zeros = unfolding.src.dtype, unfolding.zero_points.dtype
        is_within = own.min <= zeros.min and zeros.max <= own.max
        return Centres.NEVER if is_within else Centres.FOR_EXCESS

    def _epilogue(self, source: Type, pitch: int, subtracts_blank_row: bool) -> Recipe:
        images = self.images
        kernel = EpilogueKernel(
            self.isa,
            source,
            pitch,
            epilogue_element(source, images.dst, self.problem.arithmetic),
            self._without_sizes(images.epilogue),
            self._without_sizes(images.dst.data),
        )
        return emit_epilogue, PixelEpilogue(kernel, self.sliding, self.shared, subtracts_blank_row)

    def _without_sizes(self, part: Any) -> Any:
        """A group's channels may start anywhere within a vector."""
        return self.fields.without_sizes(part, -1, "stage", is_aligned=self.problem.groups == 1)


CONVOLUTIONS = (*CompiledConvolution.for_each_isa(), ReferenceConvolution)
