"""The matmul implementation that each BLAS library subclasses."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from onedpy.backends.blas import batch, fusion
from onedpy.backends.blas.gemm import A, B, D, Epilogue, Gemm
from onedpy.backends.blas.mode import Mode, admissible, fits_s8
from onedpy.backends.blas.staging import Shapes, Staging
from onedpy.execution.implementation import (
    Decline,
    Implementation,
    Relocated,
    Step,
    max_workspace,
    require,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.epilogue import Correction, EltwiseStage
from onedpy.primitives.operand import Operand, Quantized, flipped
from onedpy.primitives.problem import Matmul
from onedpy.runtime.device import Device

MIN_EXTENT_TO_ALIGN = 256
"""From this extent on, an aligned copy costs less time than a misaligned kernel loses."""
MAX_S8_K = 2**31 // 128**2
"""From this K on, a sum of s8 products can overflow s32."""
U8_SHIFT = -128
# The workspace bound for split-K: SPLITS partial results in f32, rounded up to whole tiles.
SPLITS, TILE = 16, 128

Dev = TypeVar("Dev", bound=Device)


class BlasMatmul(Implementation[Dev, Matmul]):
    """Any matmul but a grouped one, as calls of a library with reorders before and after.

    It tries each mode that is exact enough, and in each the longest epilogue first, until `call`
    does not decline.
    """

    def __init__(self, device: Dev, problem: Matmul) -> None:
        super().__init__(device, problem)
        require(not problem.offsets, "the experts' rows are known only on the device")
        require(
            problem.is_integer or not problem.attr.batch_invariant,
            "batch_invariant: the order of its float sums depends on M",
        )
        self.is_runtime = problem.is_runtime
        self._admissible(problem)

    @abstractmethod
    def modes(self) -> Sequence[Mode]:
        """The library's modes on this device, fastest first."""

    @abstractmethod
    def call(self, gemm: Gemm, scratch: Scratchpad) -> Sequence[Step]:
        """The steps of one call, in a mode of `modes`. Raises Decline if the library has none.

        It must honour `self.declared.attr`'s accumulation and determinism.
        """

    def workspace_limit(self, gemm: Gemm) -> int:
        """The most workspace that the library's heuristic may count on."""
        return min(max_workspace(), gemm.split_bytes) if self.is_runtime else max_workspace()

    def book_workspace(self, scratch: Scratchpad, gemm: Gemm, needed: int) -> str:
        """Book the workspace that an algorithm needs.

        With runtime dims it books the limit instead, since a booking must not shrink as they grow.
        """
        return scratch.book("workspace", self.workspace_limit(gemm) if self.is_runtime else needed)

    def layout(self, operand: Operand) -> MemoryDesc:
        mode = self._admissible(self.declared)[0]
        shapes = Shapes(mode, mode.fast_alignment)
        for role, tensor in ((A, self.declared.weights), (B, self.declared.src)):
            dims = (tensor.desc.mT if role == A else tensor.desc).dims
            if operand.name == tensor.data.name:
                desc = shapes.layout(role, dims, operand.dtype)
            elif operand == tensor.scales and (scales := mode.scales[role]):
                desc = shapes.scales_layout(role, dims, scales)
            else:
                continue
            if (desc := desc.mT if role == A else desc).dims == operand.dims:
                return desc
        if operand.name == self.declared.dst.data.name and mode.orders:
            return shapes.layout(D, operand.desc.mT.dims, operand.dtype).mT
        return super().layout(operand)

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        booked, reasons = len(scratch.bookings), []
        for mode in self._admissible(problem):
            for broadcasts_batch in (
                (False, True) if problem.batch and not mode.block_scales else (False,)
            ):
                try:
                    return self._schedule(mode, problem, scratch, broadcasts_batch)
                except Decline as reason:
                    scratch.rewind(booked)
                    reasons.append(reason)
        raise reasons[0]

    def _admissible(self, problem: Matmul) -> list[Mode]:
        modes = admissible(self.modes(), problem)
        types = f"{problem.src.dtype} × {problem.weights.dtype}"
        require(modes, f"it has no arithmetic that is exact enough for {types} as quantised here")
        return modes

    def _schedule(
        self, mode: Mode, problem: Matmul, scratch: Scratchpad, broadcasts_batch: bool
    ) -> list[Step]:
        """The steps of a problem in one mode.

        With `broadcasts_batch`, both inputs are broadcast into scratch, so one call covers any
        batch.
        """
        declared = self.declared
        if not mode.orders and (_is_column_major(declared) or _is_column_major(problem)):
            declared, problem = declared.transposed(), problem.transposed()
            mode = mode.swapped()
        shapes = _choose_shapes(mode, declared, problem)
        shape_dependent = _shape_dependent(mode, declared, problem) if self.is_runtime else ()
        staging = Staging(
            self.device,
            shapes,
            scratch,
            shape_dependent,
            problem.batch if broadcasts_batch else None,
        )

        tensors = flipped(problem.weights), problem.src
        correction = None
        if mode.accumulator is DataType.s32:
            inputs, correction = self._stage_s8_inputs(staging, tensors)
        elif mode.block_scales:
            inputs = [staging.input(role, Quantized(t.data)) for role, t in enumerate(tensors)]
            inputs += [staging.block_scales(role, t) for role, t in enumerate(tensors)]
        else:
            inputs = [staging.input(role, tensor) for role, tensor in enumerate(tensors)]
        self._multiply_and_finish(staging, problem, inputs, correction)
        return staging.steps

    def _stage_s8_inputs(
        self, staging: Staging, tensors: Sequence[Quantized]
    ) -> tuple[list[Operand], Correction | None]:
        """Both inputs as s8, and the compensation for their zero points and the shift of u8."""
        k = tensors[A].desc.dims[-1]
        require(k < MAX_S8_K, "sums of so many products can overflow s32")
        inputs, zeros, shifts = [], [], []
        for role, tensor in enumerate(tensors):
            is_s8 = fits_s8(tensor)
            shift = U8_SHIFT if tensor.dtype is DataType.u8 else 0
            stages = (EltwiseStage("linear", 1.0, shift),) if shift else ()
            inputs.append(staging.input(role, tensor if is_s8 else Quantized(tensor.data), stages))
            zeros.append(None if is_s8 else tensor.zero_points)
            shifts.append(shift)

        def sums(role: int, other: int) -> Operand | None:
            if not (zeros[other] or shifts[other]):
                return None
            pair = list(inputs)
            pair[other] = staging.ones(other, inputs[role])
            dims = (*inputs[role].dims[:-2], pair[A].dims[-2], pair[B].dims[-2])
            name = f"{'ab'[role]}_sums"
            result = staging.accumulator(name, dims)
            self._multiply(staging, name, pair, result, Epilogue())
            return _unpadded_result(result)

        if not any((*zeros, *shifts)):
            return inputs, None
        return inputs, Correction(
            k,
            src_sums=sums(B, A),
            weights_sums=sums(A, B),
            src_zero_points=zeros[B],
            weights_zero_points=flipped(zeros[A]),
            src_shift=shifts[B],
            weights_shift=shifts[A],
        )

    def _multiply_and_finish(
        self,
        staging: Staging,
        problem: Matmul,
        inputs: list[Operand],
        correction: Correction | None,
    ) -> None:
        """Multiply straight into dst if the library can do it all, or else into scratch."""
        shapes, dst = staging.shapes, problem.dst.data.mT
        n, m = shapes.extents(D, dst.dims)
        epilogues = fusion.prefixes(() if correction else problem.stages, problem.dst.data, (m, n))
        # A call may write dst's padding only if that leaves zeros there, as a plain integer product
        # of zero-padded inputs does.
        covers_dst = dst.desc.padded_dims == (*dst.dims[:-2], n, m) and not (
            dst.desc.is_padded and (problem.stages or not problem.is_integer)
        )
        is_all_fused = (
            len(epilogues) > len(problem.stages) and problem.dst.is_bare and not correction
        )
        is_direct = is_all_fused and covers_dst and staging.batch is None and shapes.view(D, dst)
        if is_direct and self._try_multiply(staging, inputs, dst, epilogues[-1]):
            if D in staging.shape_dependent:
                staging.accumulator("d", dst.dims)
            return
        sums = staging.accumulator("d", dst.dims)
        fused = len(epilogues) - 1
        while fused and (
            epilogues[fused].addend
            or not self._try_multiply(staging, inputs, sums, epilogues[fused])
        ):
            fused -= 1
        if not fused:
            self._multiply(staging, "product", inputs, sums, Epilogue())
        rest = replace(problem, stages=problem.stages[fused:])
        staging.reorder("finish", rest.finish(_unpadded_result(sums), correction))

    def _try_multiply(
        self, staging: Staging, inputs: Sequence[Operand], dst: Operand, epilogue: Epilogue
    ) -> bool:
        booked = len(staging.scratch.bookings)
        try:
            self._multiply(staging, "product", inputs, dst, epilogue)
        except Decline:
            staging.scratch.rewind(booked)
            return False
        return True

    def _multiply(
        self,
        staging: Staging,
        name: str,
        inputs: Sequence[Operand],
        dst: Operand,
        epilogue: Epilogue,
    ) -> None:
        """`inputs` are A and B, then their block scales if the mode has any."""
        operands = *inputs[:2], dst, *inputs[2:]
        a, b, d = (staging.shapes.view(role, operands[role]) for role in (A, B, D))
        assert a and b and d
        scales = (inputs[2].name, inputs[3].name) if inputs[2:] else None
        gemm = Gemm(staging.shapes.mode, a, b, d, epilogue=epilogue, block_scales=scales)
        tiles = round_up(gemm.m, TILE) * round_up(gemm.n, TILE) * math.prod(dst.dims[:-2])
        gemm = replace(gemm, split_bytes=DataType.f32.nbytes(SPLITS * tiles))
        gemm, shifts = batch.arrange(gemm, operands)
        steps = self.call(gemm, staging.scratch.nested(name))
        places = ({name: (name, size) for name, size in shift.items()} for shift in shifts)
        staging.steps += [Relocated(step, place) for place in places for step in steps]


def _choose_shapes(mode: Mode, declared: Matmul, problem: Matmul) -> Shapes:
    """The mode's fastest alignment, unless the copies would cost more than they save."""
    slow, fast = Shapes(mode, mode.alignment), Shapes(mode, mode.fast_alignment)
    if min(problem.n, problem.k) < MIN_EXTENT_TO_ALIGN:
        return slow
    if problem.m >= MIN_EXTENT_TO_ALIGN:
        return fast
    # With few rows, reading the weights takes most of the time, so they are not copied to align
    # them.
    weights = problem.weights.data.mT
    is_free = fast.view(A, weights) or not slow.view(A, weights)
    return fast if is_free and not declared.weights.desc.is_runtime else slow


def _shape_dependent(mode: Mode, declared: Matmul, problem: Matmul) -> set[int]:
    """The roles that need a copy in scratch for some values of the runtime dims, and not others."""
    slow, fast = Shapes(mode, mode.alignment), Shapes(mode, mode.fast_alignment)
    descs = declared.weights.desc.mT, declared.src.desc, declared.dst.desc.mT
    roles = {role for role, desc in enumerate(descs) if not fast.is_shape_independent(role, desc)}
    is_misaligned = any(
        slow.extents(role, operand.dims) != fast.extents(role, operand.dims)
        or (slow.view(role, operand) and not fast.view(role, operand))
        for role, operand in enumerate((problem.weights.data.mT, problem.src.data))
    )
    if fusion.may_become_dst(declared.stages, declared.dst.data):
        return roles | {D}
    # What a library fuses depends on the alignment of the inputs too.
    return roles | {D} if problem.stages and (roles or is_misaligned) else roles


def _unpadded_result(accumulator: Operand) -> Operand:
    """D as [M, N], without its padding, which need not hold zeros."""
    desc = accumulator.desc.mT
    return Operand(accumulator.name, MemoryDesc.from_axes(desc.dims, desc.dtype, desc.axes))


def _is_column_major(problem: Matmul) -> bool:
    strides = problem.dst.desc.strides
    return strides is not None and strides[-2] == 1 != strides[-1]
