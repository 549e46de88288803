"""Turns each of an engine's matmuls into a convolution of the same name."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

from onedpy.backends.gpu.convolution import matrices
from onedpy.backends.gpu.convolution.lowering import Form, Loading, Lowering
from onedpy.backends.gpu.convolution.unfold import ImageWindows, unfold
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.gemm.matmul import TensorCoreMatmul
from onedpy.backends.gpu.portable.windows import DepthwiseConvolution, GenericConvolution
from onedpy.execution.implementation import Implementation, Rank, Relocated, Step, require, schedule
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import Slide, Window, channels_last
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Matmul
from onedpy.symbolic import largest, smallest

MAX_CHANNEL_PADDING = 6
"""If padding would make a tap more than so many times as long, unfolding costs less."""
MAX_ROW_WISE_CHUNKS = 2
"""Pixels of up to so many chunks are loaded a row of the window at a time, which repays a copy."""


class GemmConvolution(Implementation[KernelDevice, Convolution]):
    """`convolutions` derives a class for each matmul implementation."""

    matmul_class: ClassVar[type[Implementation[Any, Matmul]]]
    pinned: Implementation[Any, Matmul] | None = None
    """A variant of the matmul, to use in place of its default."""

    def __init__(self, device: KernelDevice, declared: Convolution) -> None:
        super().__init__(device, declared)
        _require_plain_sums(declared)
        src, weights = declared.inputs
        loading, channels, row_taps = self._loading()
        is_padded = (channels, row_taps) != (declared.group_inputs, declared.window[-1].taps)
        has_borders = declared.skips_taps or bool(is_padded and weights.zero_points)
        corrects = bool(src.zero_points) and has_borders
        descs = (operand.desc for operand in declared.operands)
        has_gaps = any(desc.is_runtime and not (desc.tag or desc.is_any) for desc in descs)
        self.form = Form(loading, channels, row_taps, corrects, has_gaps)
        largest_sum = declared.k * src.dtype.magnitude * weights.largest_centred
        require(not corrects or largest_sum < 2**31, "a sum could overflow s32")

    def layout(self, operand: Operand) -> MemoryDesc:
        if operand == self.declared.weights.data:
            return self.form.weights_layout(operand)
        return channels_last(operand.dims, operand.dtype)

    def rank(self, problem: Convolution) -> Rank:
        matmul = self._first_piece(problem)
        return self._implementation(matmul).rank(matmul)

    def schedule(self, problem: Convolution, scratch: Scratchpad) -> Sequence[Step]:
        lowering = Lowering(self.device, problem, self.form, scratch)
        whole, piece = lowering.matmul, lowering.piece
        require(whole.m < 2**31, "there are too many pixels")
        if self.form.loading is Loading.UNFOLDED:
            steps = self._in_pieces(problem, whole, piece, scratch)
        else:
            steps = schedule(self._implementation(whole), whole, scratch.nested("matmul"))
        return [*lowering.before, *steps, *lowering.after]

    def variants(self, problem: Convolution) -> Iterable[Self]:
        matmul = self._first_piece(problem)
        if matmul.m == matrices.pixels(problem.dst.desc.dims):
            yield from map(self.with_matmul, self._implementation(matmul).variants(matmul))

    def matmul(self, problem: Convolution) -> Implementation[Any, Matmul]:
        """The implementation that multiplies the first piece, or all the pixels at once."""
        return self._implementation(self._first_piece(problem))

    def with_matmul(self, matmul: Implementation[Any, Matmul]) -> Self:
        variant = copy.copy(self)
        variant.pinned, variant.variant = matmul, matmul.variant
        return variant

    def _loading(self) -> tuple[Loading, int, int]:
        """How the matmul comes by its src, with the channels of a tap and the taps of a row."""
        declared, matmul = self.declared, self.matmul_class(self.device, self._probe())
        channels, (*outer, last) = declared.group_inputs, declared.window
        if declared.window.is_pointwise:
            return Loading.POINTWISE, channels, 1
        if declared.transposed or not isinstance(matmul, TensorCoreMatmul):
            return Loading.UNFOLDED, channels, last.taps

        bits = declared.src.dtype.bits
        chunk, unit = matrices.CHUNK_BITS // bits, matmul.tap_bytes() * 8 // bits
        # A group's padding would be the next group's channels, and NaN times 0 is NaN.
        longest = channels * (MAX_CHANNEL_PADDING if declared.groups == 1 else 1)
        pixel, tap = round_up(channels, chunk), round_up(channels, unit)
        is_narrow = pixel < tap and pixel <= min(MAX_ROW_WISE_CHUNKS * chunk, longest)
        has_rows = declared.groups == 1 and last.dilation == 1 and last.taps > 1
        has_rows = has_rows and max(last.before, last.after) <= last.span  # The copy is padded.
        if is_narrow and has_rows and matmul.can_unfold(Window([*outer, Slide(1)])):
            return Loading.ROW_WISE, pixel, round_up(last.taps, unit // pixel)
        if tap <= longest and matmul.can_unfold(declared.window):
            return Loading.IMPLICIT, tap, last.taps
        return Loading.UNFOLDED, channels, last.taps

    def _probe(self) -> Matmul:
        """A matmul of the convolution's types, which the matmul declines if it declines those."""
        declared, k, n = self.declared, self.declared.k, self.declared.group_outputs

        def tensor(like: Quantized, *dims: int) -> Quantized:
            data = Operand(like.data.name, MemoryDesc(dims, like.dtype, "any"))
            zeros = like.zero_points and like.zero_points.take([None, None])
            return Quantized(data, zero_points=zeros)

        return Matmul(
            src=tensor(declared.src, RUNTIME, k),
            weights=tensor(declared.weights, k, n),
            dst=tensor(declared.dst, RUNTIME, n),
            attr=declared.attr,
        )

    def _implementation(self, matmul: Matmul) -> Implementation[Any, Matmul]:
        declared = matrices.with_rows(matmul, RUNTIME) if self.declared.is_runtime else matmul
        return self.pinned or self.matmul_class(self.device, declared)

    def _first_piece(self, problem: Convolution) -> Matmul:
        lowering = Lowering(self.device, problem, self.form, Scratchpad())
        return matrices.with_rows(lowering.matmul, lowering.piece)

    def _in_pieces(
        self, problem: Convolution, whole: Matmul, piece: int, scratch: Scratchpad
    ) -> list[Step]:
        """Unfold and multiply so many rows at a time. The pieces' matmuls share one booking."""
        schedules: list[tuple[list[Step], Scratchpad]] = []
        for rows in (piece, whole.m % piece) if whole.m % piece else (piece,):
            own, matmul = Scratchpad().nested("piece"), matrices.with_rows(whole, rows)
            schedules.append((schedule(self._implementation(matmul), matmul, own), own))
        shared = scratch.book("matmul", largest(0, *(own.size for _, own in schedules)))

        inputs = *whole.src.operands, *whole.weights.operands
        by_row = [o for o in whole.operands if o.varies(-2) and o not in inputs]
        steps: list[Step] = []
        first = 0
        while first < whole.m:
            inner, own = schedules[0 if first + piece <= whole.m else -1]
            places = {key: (shared, booking.offset) for key, booking in own.bookings.items()}
            for operand in by_row:
                skipped = operand.dtype.nbytes(first * operand.desc.axes[-2].stride)
                places[operand.name] = operand.name, skipped
            rows = smallest(piece, whole.m - first)
            steps.append(unfold(self.device, ImageWindows.of(problem), whole.src.data, first, rows))
            steps += (Relocated(step, places) for step in inner)
            first += piece
        return steps


def convolutions(matmuls: Iterable[type[Implementation[Any, Matmul]]]) -> tuple[type[Any], ...]:
    """An engine's list: the depthwise kernel, a GEMM on each of these, and the generic kernel."""

    def derive(kind: type[Implementation[Any, Matmul]]) -> type[GemmConvolution]:
        name = "unfolding" if kind.is_generic else kind.name
        traits = {"matmul_class": kind, "name": name, "family": kind.family}
        return type(f"{kind.__name__}Convolution", (GemmConvolution,), traits)

    return DepthwiseConvolution, *map(derive, matmuls), GenericConvolution


def _require_plain_sums(problem: Convolution) -> None:
    """Decline unless each sum is of the stored values, less zero points that it has only one of."""
    src, weights = problem.inputs
    axes = range(src.desc.rank)
    require(src.dtype.bits >= 8, "src has 4 bits")
    require(not (src.scales or weights.scales), "scales vary within a sum")
    if zeros := src.zero_points:
        require(problem.is_integer, "src has a zero point, and the sums are of floats")
        require(not any(map(zeros.varies, axes)), "src has several zero points")
    if zeros := weights.zero_points:
        is_by_channel = not any(map(zeros.varies, axes[1:])) and zeros.group(0) == 1
        require(is_by_channel, "the weights' zero points are not one for each channel, or for all")
