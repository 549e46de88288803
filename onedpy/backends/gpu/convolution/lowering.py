"""Turns a convolution into a matmul, with the passes that must come before and after it."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from onedpy.backends.gpu.convolution import matrices
from onedpy.backends.gpu.convolution.unfold import ImageWindows, unfold
from onedpy.backends.gpu.device import KernelDevice
from onedpy.execution.implementation import Step, dispatch
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Axis, Factor, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.epilogue import Correction, EltwiseStage, Stage
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import Slide, Window, channels_last
from onedpy.primitives.operand import Operand, Quantized, mapped
from onedpy.primitives.problem import Elementwise, Matmul, Problem, Unfolding
from onedpy.symbolic import smallest

PIECE_BYTES = 32 << 20
"""So much is unfolded at a time, which is little enough to be read back from a large L2."""
PIECE_STEP = 256
"""A piece has a multiple of so many rows, so that every operand's next piece is aligned."""


class Loading(Enum):
    """How the matmul comes by its src, which has a row for each window."""

    POINTWISE = auto()
    """The image's pixels are those rows."""
    IMPLICIT = auto()
    """The matmul's kernel reads each window from the image."""
    ROW_WISE = auto()
    """Likewise, but from a padded copy, in which a window's whole row serves as one tap."""
    UNFOLDED = auto()
    """A kernel of its own copies the windows to scratch, a piece at a time."""


class Form(NamedTuple):
    """What is decided when a convolution is declared, and then holds for every runtime shape."""

    loading: Loading
    channels: int
    """The length of one tap along K. It may be more than a group's channels."""
    row_taps: int
    """The taps that K has for each row of the window. They may likewise be more than it has."""
    corrects_each_pixel: bool
    """Whether src's zero point multiplies other sums of the weights at the image's borders."""
    may_have_gaps: bool
    """Whether explicit strides meet runtime dims. A smaller shape may then need more copies."""

    def weights_layout(self, weights: Operand) -> MemoryDesc:
        return matrices.weights_layout(weights.dims, weights.dtype, self.channels, self.row_taps)


class Lowering:
    """`matmul` covers all the pixels. An unfolded src holds only `piece` of its rows at a time."""

    def __init__(
        self, device: KernelDevice, problem: Convolution, form: Form, scratch: Scratchpad
    ) -> None:
        self._device, self._problem, self._form, self._scratch = device, problem, form, scratch
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.piece = matrices.pixels(problem.dst.desc.dims)

        weights = self._weights()
        src, unfolding = self._src()
        src_zeros, correction = problem.src.zero_points, None
        if form.corrects_each_pixel:
            sums = self._weights_sums(replace(problem.weights, data=weights))
            src_zeros, correction = None, Correction(0, None, sums, src_zeros)
        fused = self._fused_part(None if unfolding else correction)
        weights_zeros = problem.weights.zero_points
        by_channel = weights_zeros and weights_zeros.take([1, 0, *range(2, weights.desc.rank)])
        self.matmul = Matmul(
            src=Quantized(src, zero_points=src_zeros and self._as_matrices(src_zeros)),
            weights=Quantized(
                matrices.weights_matrices(weights, problem.groups),
                zero_points=by_channel and self._as_matrices(by_channel),
            ),
            dst=mapped(fused.dst, self._as_matrices),
            stages=mapped(fused.stages, self._as_matrices),
            attr=problem.attr,
            unfolding=unfolding,
            correction=self._fused_correction(correction) if unfolding and correction else None,
            has_pixels=True,
        )

    def _weights(self) -> Operand:
        weights = self._problem.weights.data
        layout = self._form.weights_layout(weights)
        if weights.desc == layout:
            return Operand(weights.name, layout)
        return self._copied(weights, layout)

    def _src(self) -> tuple[Operand, Unfolding | None]:
        problem, (loading, channels, row_taps, *_) = self._problem, self._form
        image, groups = problem.src.data, problem.groups
        if loading is Loading.POINTWISE:
            layout = channels_last(image.dims, image.dtype)
            if matrices.as_rows(image, groups):
                self._book_spare(image.name, layout)
            else:
                image = self._copied(image, layout)
            rows = matrices.as_rows(image, groups)
            assert rows
            return rows, None
        dims = groups, self.piece, math.prod(problem.window.kernel[:-1]) * row_taps * channels
        if loading is not Loading.UNFOLDED:
            if loading is Loading.ROW_WISE:
                unfolding = self._row_wise(image)
            else:
                unfolding = Unfolding(self._in_chunks(image), problem.window, channels)
            # The matrix has no memory of its own, so its strides only keep it within the image.
            return matrices.matrices(unfolding.image.name, dims, image.dtype, (0, 0, 1)), unfolding
        pitch = matrices.row_pitch(dims[-1], image.dtype)
        most = PIECE_BYTES // image.dtype.nbytes(groups * pitch * PIECE_STEP) or 1
        self.piece = smallest(self.piece, most * PIECE_STEP)
        name = self._scratch.book("windows", image.dtype.nbytes(groups * self.piece * pitch))
        return matrices.matrices(name, dims, image.dtype, (self.piece * pitch, pitch, 1)), None

    def _row_wise(self, image: Operand) -> Unfolding:
        """Pad the image's rows and channels, and view each window's row as the channels of a pixel.

        Those pixels overlap in memory. The window that is left has one tap along the last dim.
        """
        problem, (_, channels, row_taps, *_) = self._problem, self._form
        (*outer, last), (batch, _, *size) = problem.window, image.dims
        padding = Window([*[Slide(1)] * len(outer), Slide(1, before=last.before, after=last.after)])
        padded = padding.outputs(tuple(size))
        copy = self._book(image.name, (batch, channels, *padded), image.dtype)
        rows = matrices.pixels(copy.dims)
        pixels = matrices.matrices(copy.name, (1, rows, channels), copy.dtype, (0, channels, 1))
        source = ImageWindows(image, padding, padded)
        self.before.append(unfold(self._device, source, pixels, 0, rows))
        dims = batch, last.taps * channels, *size[:-1], problem.dst.desc.dims[-1]
        strides = *(axis.stride for axis in copy.desc.axes[:-1]), last.stride * channels
        view = Operand(copy.name, MemoryDesc(dims, copy.dtype, strides=strides))
        return Unfolding(view, Window([*outer, Slide(1)]), row_taps * channels)

    def _in_chunks(self, image: Operand) -> Operand:
        """The image with its channels last, in whole chunks: itself, or a copy with zeros added."""
        chunk, (batch, channels, *spatial) = matrices.CHUNK_BITS // image.dtype.bits, image.dims
        strides, layout = image.desc.strides, channels_last(image.dims, image.dtype, chunk)
        if strides and strides[1] == 1 and channels % chunk == 0:
            outer = (strides[d] for d in range(len(strides)) if d != 1 and image.varies(d))
            if all(stride > 0 and stride % chunk == 0 for stride in outer):
                self._book_spare(image.name, layout)
                return image
        copy = self._copied(image, layout)
        padded = batch, round_up(channels, chunk), *spatial
        return Operand(copy.name, channels_last(padded, image.dtype))

    def _weights_sums(self, weights: Quantized) -> Operand:
        """Each pixel's sums of the weights that meet src: the convolution of an image of ones."""
        problem = self._problem
        ones = self._book("ones", (1, *problem.src.desc.dims[1:]), DataType.s8)
        sums = self._book("sums", (1, *problem.dst.desc.dims[1:]), DataType.s32)
        zeros = problem.src.zero_points
        assert zeros
        anything = Quantized(Operand(zeros.name, zeros.desc.broadcast_to(ones.dims)))
        to_one = EltwiseStage("linear", alpha=0, beta=1)
        fill = Elementwise(src=anything, dst=Quantized(ones), stages=(to_one,))
        self.before += dispatch(self._device, fill, self._scratch.nested("ones"))
        of_ones = replace(
            problem,
            src=Quantized(ones),
            weights=weights,
            dst=Quantized(sums),
            stages=(),
            dynamic=False,
        )
        self.before += dispatch(self._device, of_ones, self._scratch.nested("sums"))
        return sums

    def _fused_correction(self, correction: Correction) -> Correction:
        """The correction over the matmul's rows, along which the sums repeat for each image."""
        sums, zeros = correction.weights_sums, correction.src_zero_points
        assert sums and zeros
        groups, columns = self._problem.groups, self._problem.group_outputs
        rows = Axis(0, (Factor(matrices.pixels(sums.dims), groups * columns),))
        dims, axes = (groups, self.piece, columns), (Axis(columns), rows, Axis(1))
        repeated = Operand(sums.name, MemoryDesc.from_axes(dims, sums.dtype, axes))
        return Correction(0, None, repeated, self._as_matrices(zeros))

    def _fused_part(self, correction: Correction | None) -> Problem:
        """As much of the epilogue as has matrices for operands. A pass after it does the rest."""
        problem, dst = self._problem, self._problem.dst
        # What is a matrix depends on the batch, and a fused function may round in another way.
        may_fuse = not (correction or problem.attr.batch_invariant)
        stages = problem.stages if problem.dynamic else problem.epilogue
        count = self._fusable(stages) if may_fuse else 0
        fuses_all = may_fuse and count == len(stages)
        dtype = DataType.s32 if correction else problem.arithmetic.exact_type
        layout = channels_last(dst.desc.dims, dtype)
        if fuses_all and matrices.as_rows(dst.data, problem.groups) and not problem.dynamic:
            self._book_spare("dst", layout)
            return problem
        if fuses_all and not self._form.may_have_gaps:
            first, rest = problem.through_rows(self._scratch, layout.tag)
        else:
            sums = Quantized(self._book("dst", dst.desc.dims, dtype))
            first = replace(problem, dst=sums, stages=problem.stages[:count])
            rest = Elementwise(
                src=sums,
                dst=dst,
                stages=problem.stages[count:],
                dynamic=problem.dynamic,
                correction=correction,
            )
        self.after += dispatch(self._device, rest, self._scratch.nested("dst"))
        return first

    def _fusable(self, stages: tuple[Stage, ...]) -> int:
        """How many of the stages come before the first one that has no matrix for an operand."""
        dims, groups = self._problem.dst.desc.dims, self._problem.groups
        for i, stage in enumerate(stages):
            if not all(matrices.as_matrices(operand, dims, groups) for operand in stage.operands):
                return i
        return len(stages)

    def _as_matrices(self, operand: Operand) -> Operand:
        found = matrices.as_matrices(operand, self._problem.dst.desc.dims, self._problem.groups)
        assert found
        return found

    def _book_spare(self, name: str, layout: MemoryDesc) -> None:
        """Book a copy that this shape does without, so that scratch never shrinks as it grows."""
        if self._form.may_have_gaps:
            self._scratch.book(name, layout.size)

    def _book(self, name: str, dims: tuple[int, ...], dtype: DataType) -> Operand:
        return Operand.book(self._scratch, name, channels_last(dims, dtype))

    def _copied(self, operand: Operand, layout: MemoryDesc) -> Operand:
        copy = Operand.book(self._scratch, operand.name, layout)
        reorder = Elementwise(src=Quantized(operand), dst=Quantized(copy))
        self.before += dispatch(self._device, reorder, self._scratch.nested(operand.name))
        return copy
