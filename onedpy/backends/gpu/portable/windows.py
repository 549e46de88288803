"""Pooling, LRN, resampling, and the convolutions that are summed tap by tap."""

from __future__ import annotations

from collections.abc import Sequence

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.portable.rows import GenericRows
from onedpy.backends.gpu.portable.window_kernel import WindowKernel
from onedpy.backends.gpu.portable.window_tile import MAX_PATCH_WORDS
from onedpy.execution.implementation import Implementation, Rank, Step, require
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.filters import Convolution
from onedpy.primitives.operand import Operand
from onedpy.primitives.windows import Filtering, Windows, preferred_layout


class GenericWindows(Generated[Windows]):
    def layout(self, operand: Operand) -> MemoryDesc:
        return preferred_layout(operand)

    def schedule(self, problem: Windows, scratch: Scratchpad) -> Sequence[Step]:
        # A reduction shares a window among threads, which pays if it is long and the only one.
        declared, reduction = self.declared.as_reduction(), problem.as_reduction()
        if declared and reduction and problem.window_size > MAX_PATCH_WORDS:
            return GenericRows(self.device, declared).schedule(reduction, scratch)
        return super().schedule(problem.with_scales_last(), scratch)

    def kernels(self, problem: Windows, scratch: Scratchpad) -> Sequence[Step]:
        return [WindowKernel(self.device, problem).step()]


class GenericConvolution(Implementation[KernelDevice, Convolution]):
    """Takes every convolution, on the ordinary arithmetic units."""

    name, family, is_generic = Generated.name, Generated.family, True

    def layout(self, operand: Operand) -> MemoryDesc:
        return preferred_layout(operand)

    def rank(self, problem: Convolution) -> Rank:
        return Rank.LAST

    def schedule(self, problem: Convolution, scratch: Scratchpad) -> Sequence[Step]:
        windows = Filtering.of(problem)
        return GenericWindows(self.device, windows).schedule(windows, scratch)


class DepthwiseConvolution(GenericConvolution):
    """The same kernel, ahead of the GEMMs, which would have one channel to sum over."""

    name, is_generic = "depthwise", False

    def __init__(self, device: KernelDevice, declared: Convolution) -> None:
        super().__init__(device, declared)
        require(declared.is_depthwise, "it is not depthwise")

    def rank(self, problem: Convolution) -> Rank:
        return Rank.FIRST
