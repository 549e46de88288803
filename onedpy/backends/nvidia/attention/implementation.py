"""The attention that runs on the matrix units, and its choice between the two kernels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from onedpy.backends.gpu.gemm.mainloop import HALVES
from onedpy.backends.gpu.portable.attention import MAX_ROWS, Splits, box_size, row_tiles
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.nvidia.attention import decode, prefill
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.execution.implementation import Step, require
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.heads import Attention
from onedpy.primitives.problem import Arithmetic

WIDEST_HEAD = 256
DECODE_TILES, PREFILL_TILES = 80, 132
"""The two kernels take about as long for so many of their tiles."""


class TensorCoreAttention(Generated[Attention]):
    """Every family has the same kernel for a few queries, and a subclass adds its own for many."""

    is_generic = False
    device: CudaDevice
    block_m: ClassVar[int]
    """The queries in one tile of the prefill kernel."""
    max_cluster: ClassVar[int]

    def __init__(self, device: CudaDevice, declared: Attention) -> None:
        super().__init__(device, declared)
        query = declared.src
        require(
            query.dtype in HALVES and query.is_bare, "query must be f16 or bf16, with no scales"
        )
        require(declared.arithmetic is Arithmetic.SINGLE, "a tensor is f64")
        for tensor in (declared.key, declared.value):
            is_narrow = tensor.dtype is query.dtype or tensor.dtype.bits <= 8
            require(is_narrow, f"{tensor.data.name} must have the query's type, or 8 bits or fewer")
            require(tensor.dtype is not DataType.e8m0, f"{tensor.data.name} is e8m0")
        require(not declared.attr.batch_invariant, "the order of its sums depends on the shape")

    @abstractmethod
    def can_load(self, desc: MemoryDesc) -> bool:
        """Whether the prefill kernel can read a tensor of the query's type in place."""

    @abstractmethod
    def prefill(self, problem: Attention) -> Step:
        """The prefill kernel, for inputs that it can read."""

    def kernels(self, problem: Attention, scratch: Scratchpad) -> Sequence[Step]:
        head_size, value_size = (t.desc.dims[-1] for t in (problem.key, problem.value))
        require(max(head_size, value_size) <= WIDEST_HEAD, "a head is larger than 256")
        require(value_size % 2 == 0, "value's heads have an odd size")
        if self._decodes(problem):
            return decode.steps(self.device, problem, self.max_cluster, scratch)
        if RUNTIME in self.declared.src.desc.dims and decode.splits_keys(problem, self.max_cluster):
            Splits.book(problem, 1, scratch)  # Fewer queries must not need more scratch than these.
        problem, copies = prefill.with_readable_inputs(self.device, problem, self.can_load, scratch)
        return [*copies, self.prefill(problem)]

    def _decodes(self, problem: Attention) -> bool:
        if box_size(problem.key) < decode.MIN_KEY_BOX:
            return False
        sms, tiles = self.device.multiprocessors, row_tiles(problem, MAX_ROWS)
        prefill_tiles = max(prefill.tiles(problem, self.block_m), sms)
        is_cheaper = tiles * PREFILL_TILES <= DECODE_TILES * prefill_tiles
        return problem.rows <= 2 * MAX_ROWS or is_cheaper
