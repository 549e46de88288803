"""The step that compiles and launches one GEMM kernel, alone or together with its siblings."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from onedpy.backends.gpu.gemm.planner import Planner
from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.gemm.source import GemmSource, Header
from onedpy.backends.nvidia.launch import Grid, kernel_launch
from onedpy.execution.implementation import Addresses, Step
from onedpy.memory.layout import ceil_div
from onedpy.runtime.launch import Address, Launch, Word

S = TypeVar("S", bound=GemmSource)

MAX_SIBLINGS = 4
MAX_SIBLING_ROWS = 64
"""Siblings share a launch up to this height of tile. Taller ones fill the card each by itself."""


@dataclass(frozen=True)
class Gemm(Step, Generic[S]):
    source_class: ClassVar[Any]
    """The class `S`, which takes the problem, the declared problem and the mainloop."""

    device: CudaDevice
    source: S
    shape: GemmShape
    tiling: Tiling
    planner: Planner
    precompiled_tilings: tuple[Tiling, ...] = ()
    """The tilings for every value of a runtime M, which are compiled before any call needs one."""

    def prepare(self, *, wait: bool = True) -> None:
        tilings = dict.fromkeys((*self.precompiled_tilings, self.tiling))
        self.device.prepare(map(self.source.kernel, tilings), wait=wait)

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        return self.launch_all([(self, addresses)], self.tiling, self.shape)

    def joint_launches(self, siblings: Sequence[tuple[Step, Addresses]]) -> Sequence[Launch] | None:
        gemms = [(step, at) for step, at in siblings if isinstance(step, type(self))]
        if not len(siblings) == len(gemms) <= MAX_SIBLINGS:
            return None
        whole = self.shape._replace(n=sum(gemm.shape.n for gemm, _ in gemms))
        planner = self.planner.for_runtime_m(whole)
        tiling, source = planner.best(whole), self.source
        if not self._serves_siblings(tiling):
            return None
        if any(gemm.source.kernel(tiling) != source.kernel(tiling) for gemm, _ in gemms[1:]):
            return None
        others = (t for t in planner.tilings if t != tiling and self._serves_siblings(t))
        self.device.prepare((source.kernel(t, len(gemms)) for t in others), wait=False)
        return self.launch_all(gemms, tiling, whole)

    def _serves_siblings(self, tiling: Tiling) -> bool:
        if self.source.problem.src_rows:
            return tiling.can_gather
        # Experts' tall tiles leave a ragged last wave, and their src is too large to stay in L2.
        return tiling.block_m <= MAX_SIBLING_ROWS or (self.shape.is_grouped and tiling.blockwise)

    @abstractmethod
    def launch_all(
        self, gemms: Sequence[tuple[Self, Addresses]], tiling: Tiling, whole: GemmShape
    ) -> Sequence[Launch]:
        """`whole` has the columns of all the problems, which differ in nothing else."""

    def arguments(
        self, gemms: Sequence[tuple[Self, Addresses]], tiling: Tiling, whole: GemmShape
    ) -> tuple[list[Word], int]:
        """Each problem's `Args` in turn, and the blocks that they take together."""
        sms, box_rows = self.device.multiprocessors, tiling.rows_per_load(whole)
        k_tiles, triggers = ceil_div(whole.k, tiling.block_k), tiling.early_pdl_trigger(whole, sms)
        # Experts' tiles are too many and too short for a block each, so the SMs are shared out.
        share = max(sms // len(gemms), tiling.multicast) if whole.is_grouped else sms
        words: list[Word] = []
        blocks = 0
        for gemm, addresses in gemms:
            shape, own = gemm.shape, tiling.blocks(gemm.shape, share)
            header = Header(*shape[:3], k_tiles, shape.batches, box_rows, triggers, blocks, own)
            words += gemm.source.arguments.slots.struct(header, addresses).words
            blocks += own
        return words, blocks

    def kernel_launch(
        self, tiling: Tiling, siblings: int, blocks: int, parameters: Sequence[Address]
    ) -> Launch:
        threads, device = self.source.threads(tiling), self.device
        grid = Grid(blocks, threads, tiling.shared_bytes, device.overlaps_grids)
        function = device.function(self.source.kernel(tiling, siblings))
        return kernel_launch(function, grid, parameters)
