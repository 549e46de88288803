"""The matmul implementation: converts what the kernel cannot read or write, and picks a tiling."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from onedpy.backends.gpu.gemm.architecture import Architecture
from onedpy.backends.gpu.gemm.epilogue import blocked_axis, fuses_dynamic_scales
from onedpy.backends.gpu.gemm.mainloop import Mainloop, MainloopKind, WeightsOrder, select_mainloop
from onedpy.backends.gpu.gemm.planner import Planner, planner_for
from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.backends.nested.routed import GatheringMatmul
from onedpy.execution.implementation import D, Implementation, Step, dispatch, require
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.geometry import Window
from onedpy.primitives.indexing import Gather
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Elementwise, Matmul

TUNED_TILINGS = 6
"""The tuner times this many of the cost model's best tilings."""


class TensorCoreMatmul(Implementation[D, Matmul], GatheringMatmul):
    """A GEMM kernel with a fused epilogue. A subclass names an architecture and launches it."""

    arch: Architecture
    tiling: Tiling | None = None
    """A tiling to use in place of the cost model's choice."""

    def __init__(self, device: D, problem: Matmul) -> None:
        super().__init__(device, problem)
        self._fuses_scales = problem.dynamic and fuses_dynamic_scales(self.arch, problem)
        self.mainloop = self._mainloop(problem)
        is_double = problem.arithmetic is Arithmetic.DOUBLE
        require(not is_double or problem.is_integer, "an f64 dst needs f64 sums")

    @property
    @abstractmethod
    def sms(self) -> int:
        """The number of multiprocessors on the device."""

    @abstractmethod
    def gemm(
        self, problem: Matmul, shape: GemmShape, tiling: Tiling, precompiled: tuple[Tiling, ...]
    ) -> Step:
        """The step that runs the kernel, on operands that it can read and write as they are."""

    def can_gather(self) -> bool:
        src = self.declared.src
        return src.dtype is self.mainloop.src and not src.scales

    @abstractmethod
    def tap_bytes(self) -> int:
        """With `Matmul.unfolding`, the length of each tap along K must be a multiple of this."""

    def can_unfold(self, window: Window) -> bool:
        """Whether it can follow `Matmul.unfolding` for this window, in its declared types."""
        return self.declared.src.dtype is self.mainloop.src and self.arch.can_unfold(window)

    def layout(self, operand: Operand) -> MemoryDesc:
        if operand == self.declared.weights.data and operand.dtype is self.mainloop.weights:
            return self.mainloop.weights_layout(operand.dims)
        if operand == self.declared.src.data and operand.dtype is self.mainloop.src:
            return self.mainloop.src_layout(operand.dims)
        return super().layout(operand)

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        arch, mainloop, shape = self.arch, self._mainloop(problem), _shape(problem)
        require(all(dim <= arch.max_dim for dim in shape[:3]), f"M, N or K is over {arch.max_dim}")
        tiling, precompiled = self._choose_tiling(mainloop, shape)
        tiles = tiling.cluster_tiles(shape) * tiling.split_k
        require(tiles <= arch.max_tiles, "there are too many tiles")

        problem, convert_src = self._with_readable_src(problem, tiling, scratch)
        weights, convert_weights = self._readable_weights(problem.weights, mainloop, scratch)
        convert_dst: list[Step] = []
        if not (self._fuses_scales or problem.writes_rows or blocked_axis(arch, problem)):
            problem, rest = problem.through_rows(scratch)
            convert_dst = dispatch(self.device, rest, scratch.nested("dst"))
        gemm = self.gemm(replace(problem, weights=weights), shape, tiling, precompiled)
        return [*convert_src, *convert_weights, gemm, *convert_dst]

    def variants(self, problem: Matmul) -> Iterable[Self]:
        if self.declared.m == RUNTIME:  # No one tiling suits every M.
            return
        ranked = self._planner(self._mainloop(problem)).ranked(_shape(problem))
        yield from map(self.with_tiling, ranked[1:TUNED_TILINGS])

    def copies_inputs(self, problem: Matmul) -> bool:
        """Whether src or the weights must first be converted, by a launch of their own."""
        (src, weights), mainloop = problem.inputs, self._mainloop(problem)
        return not (self._reads_src(src, mainloop) and self._readable_order(weights, mainloop))

    def cycles(self, problem: Matmul) -> float:
        """The cost model's time for the kernel, in its best tiling."""
        return self._planner(self._mainloop(problem)).least_cycles(_shape(problem))

    def with_tiling(self, tiling: Tiling) -> Self:
        variant = copy.copy(self)
        variant.tiling, variant.variant = tiling, str(tiling)
        return variant

    def _mainloop(self, problem: Matmul) -> Mainloop:
        mainloop = select_mainloop(self.arch, problem)
        best = WeightsOrder.PACKED if mainloop.converts_weights else WeightsOrder.K_MAJOR
        order = self._readable_order(problem.weights, mainloop) or best
        mainloop = replace(mainloop, order=order, has_pixels=problem.has_pixels)
        scales = problem.dst.scales if self._fuses_scales else None
        return replace(mainloop, dst_group=scales.group(-1)) if scales else mainloop

    def _planner(self, mainloop: Mainloop) -> Planner:
        # The fastest order of additions depends on M, and the order decides how floats round.
        may_reassociate = self.declared.is_integer or not self.declared.attr.batch_invariant
        return planner_for(mainloop, self.sms, may_reassociate)

    def _choose_tiling(
        self, mainloop: Mainloop, shape: GemmShape
    ) -> tuple[Tiling, tuple[Tiling, ...]]:
        """The tiling for this shape, and those to precompile for other values of M."""
        if self.tiling and self.tiling.mainloop == mainloop:
            return self.tiling, ()
        planner = self._planner(mainloop)
        if self.declared.m != RUNTIME:
            return planner.best(shape), ()
        planner = planner.for_runtime_m(shape)
        return planner.best(shape), planner.tilings

    def _reads_src(self, src: Quantized, mainloop: Mainloop) -> bool:
        return src.dtype is mainloop.src and self.arch.can_load(src.desc)

    def _readable_order(self, weights: Quantized, mainloop: Mainloop) -> WeightsOrder | None:
        """The order in which the kernel can read the weights as they are, if there is one."""
        desc, converts = weights.desc, mainloop.converts_weights
        if desc.is_any or desc.is_runtime or weights.dtype is not mainloop.weights:
            return None
        if converts and desc == mainloop.weights_layout(desc.dims):
            return WeightsOrder.PACKED
        # Only some values of a runtime dim are aligned, and the kernel for a copy must serve all.
        if self.arch.can_load(desc.mT) and not (converts and self.declared.k == RUNTIME):
            return WeightsOrder.K_MAJOR
        if self.arch.can_load(desc) and self.declared.n != RUNTIME:
            return WeightsOrder.N_MAJOR
        return None

    def _with_readable_src(
        self, problem: Matmul, tiling: Tiling, scratch: Scratchpad
    ) -> tuple[Matmul, list[Step]]:
        """The problem with a src that the kernel reads as it is, and the steps that make that."""
        src, mainloop = problem.src, tiling.mainloop
        if problem.unfolding:
            return problem, []
        if not problem.src_rows:
            src, steps = self._readable_src(src, mainloop, scratch)
            return replace(problem, src=src), steps
        # Only the length of a row is padded, so that the gather writes plain rows in one launch.
        dims = 1, problem.m, problem.k
        pitch = mainloop.src_layout(dims).padded_dims[-1]
        layout = MemoryDesc(dims, src.dtype, strides=(problem.m * pitch, pitch, 1))
        rows = Operand.book(scratch, src.data.name, layout)
        is_readable = self._reads_src(src, mainloop)
        if tiling.can_gather and is_readable:
            return problem, []
        gather = Gather(src=Quantized(src.data), dst=Quantized(rows), indices=problem.src_rows)
        steps = dispatch(self.device, gather, scratch.nested(src.data.name))
        # A tiling that cannot gather ignores `src_rows`, which lets all tilings share one source.
        src_rows = problem.src_rows if is_readable else None
        return replace(problem, src=replace(src, data=rows), src_rows=src_rows), steps

    def _readable_src(
        self, src: Quantized, mainloop: Mainloop, scratch: Scratchpad
    ) -> tuple[Quantized, list[Step]]:
        layout = mainloop.src_layout(src.desc.dims)
        if mainloop.kind is MainloopKind.MIXED_INPUT and src.scales:  # The reorder applies them.
            data, steps = self._reordered(src, layout, scratch, is_readable=False)
            return Quantized(data), steps
        is_readable = self._reads_src(src, mainloop)
        data, steps = self._reordered(Quantized(src.data), layout, scratch, is_readable=is_readable)
        return replace(src, data=data), steps

    def _readable_weights(
        self, weights: Quantized, mainloop: Mainloop, scratch: Scratchpad
    ) -> tuple[Quantized, list[Step]]:
        layout, bare = mainloop.weights_layout(weights.desc.dims), Quantized(weights.data)
        is_readable = bool(self._readable_order(weights, mainloop))
        data, steps = self._reordered(bare, layout, scratch, is_readable=is_readable)
        return replace(weights, data=data), steps

    def _reordered(
        self, tensor: Quantized, layout: MemoryDesc, scratch: Scratchpad, *, is_readable: bool
    ) -> tuple[Operand, list[Step]]:
        """An input itself if it is readable, or else its copy in `layout` and the steps for it."""
        name = tensor.data.name
        # A runtime K may be aligned where a smaller one is not, and scratch must serve them both.
        if is_readable and self.declared.k != RUNTIME:
            return tensor.data, []
        copied = Operand.book(scratch, name, layout)
        if is_readable:
            return tensor.data, []
        reorder = Elementwise(src=tensor, dst=Quantized(copied))
        return copied, dispatch(self.device, reorder, scratch.nested(name))


def _shape(problem: Matmul) -> GemmShape:
    batches = math.prod(problem.batch)
    return GemmShape(problem.m, problem.n, problem.k, batches, bool(problem.offsets))
