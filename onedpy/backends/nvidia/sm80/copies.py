"""Describes src and the weights to the threads that copy them, 16 bytes at a time, by cp.async."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onedpy.backends.gpu.arguments import KernelArguments
from onedpy.backends.gpu.gemm.architecture import CHUNK_BYTES
from onedpy.backends.gpu.gemm.mainloop import Mainloop, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import WARPGROUP_WARPS
from onedpy.backends.gpu.printer import Expr
from onedpy.backends.nvidia.gemm.architecture import PACKED_WARP_BYTES
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import Axis, Factor, ceil_div, merged
from onedpy.primitives.operand import Operand

RUN_CHUNKS = 2
"""A row is contiguous for at least so many chunks, which is the width of the col32 orders."""
ROW_BLOCK = 32
"""Blocks of rows must divide this, so that every k-tile lies alike."""
MAX_BYTES = CHUNK_BYTES << 31
"""Chunks are numbered in 31 bits."""
MAX_K = 1 << 24
"""So are the bytes of a row, which in packed weights has 16 columns."""


def is_loadable(desc: MemoryDesc) -> bool:
    """Whether the tensor is made of aligned chunks along its last dim."""
    *batch, rows = desc.axes[:-1]
    if any(axis.blocks for axis in batch) or ROW_BLOCK % rows.block:
        return False
    outer = zip(desc.axes[:-1], desc.dims, strict=False)
    strides = [stride for axis, extent in outer for _, stride in axis.factors(extent)]
    run_stride, chunk = _run_stride(desc), CHUNK_BYTES * 8 // desc.dtype.bits
    ends_on_a_byte = desc.dims[-1] * desc.dtype.bits % 8 == 0
    strides += [stride for _, stride in rows.blocks]
    return bool(run_stride and ends_on_a_byte) and not any(
        s % chunk for s in (run_stride, *strides)
    )


@dataclass(frozen=True)
class ChunkedTensor:
    """Matrices whose rows are made of chunks. The width is in bytes, and the axes are in chunks."""

    operand: Operand
    rows: int
    width: int
    row_axis: Axis
    chunk_axis: Axis
    batch_strides: tuple[int, ...]
    line_row_bit: int = 0
    """In the col32 orders, a line of 128 bytes has four rows that differ in bit 0 and this one."""

    @classmethod
    def of_src(cls, src: Operand) -> ChunkedTensor:
        desc, chunk = src.desc, CHUNK_BYTES * 8 // src.dtype.bits
        stride, blocks = desc.axes[-2]
        rows = Axis(stride // chunk, tuple(Factor(size, s // chunk) for size, s in blocks))
        runs = Axis(_run_stride(desc) // chunk, (Factor(RUN_CHUNKS, 1),))
        bit = 0
        if desc.axes[-1].blocks and rows.offset(1) == RUN_CHUNKS:
            bit = next((b for b in (1, 3) if rows.offset(1 << b) == 2 * RUN_CHUNKS), 0)
        width = src.dtype.nbytes(desc.dims[-1])
        return cls(src, desc.dims[-2], width, rows, runs, _batch_strides(desc), bit)

    @classmethod
    def of_weights(cls, weights: Operand, mainloop: Mainloop) -> ChunkedTensor:
        """A row is one column of K-major weights, or one warp's columns of packed ones.

        Of N-major weights, it is all the columns at one index of K.
        """
        if mainloop.order is not WeightsOrder.PACKED:
            return cls.of_src(weights if mainloop.order is WeightsOrder.N_MAJOR else weights.mT)
        desc, run = mainloop.weights_layout(weights.dims), PACKED_WARP_BYTES // CHUNK_BYTES
        panel_bytes = desc.dtype.nbytes(desc.axes[-1].stride)
        rows = Axis(panel_bytes // CHUNK_BYTES, (Factor(WARPGROUP_WARPS, run),))
        runs = Axis(WARPGROUP_WARPS * run, (Factor(run, 1),))
        count = ceil_div(desc.dims[-1], mainloop.arch.warpgroup_tile_n // WARPGROUP_WARPS)
        width = panel_bytes // WARPGROUP_WARPS
        return cls(weights, count, width, rows, runs, _batch_strides(desc))


class TensorType:
    """The type through which kernels/copier.cuh finds a tensor. `str` prints its definition."""

    def __init__(
        self, name: str, tensor: ChunkedTensor, slots: KernelArguments, is_ragged: bool
    ) -> None:
        self._name, self._tensor, self._is_ragged = name, tensor, is_ragged
        sizes = tensor.row_axis.stride, tensor.chunk_axis.stride, tensor.rows, tensor.width
        self._sizes = [slots.size((name, "size", i), size) for i, size in enumerate(sizes)]
        self._base = slots.pointer(tensor.operand)

    def __str__(self) -> str:
        tensor = self._tensor
        sizes: list[Any] = [Expr(f"u32({size})") for size in self._sizes]
        row_stride, chunk_stride, rows, width = sizes
        offset = tensor.row_axis._replace(stride=row_stride).offset(Expr("row"))
        offset += tensor.chunk_axis._replace(stride=chunk_stride).offset(Expr("chunk"))
        return f"""
struct {self._name} {{
  static constexpr int IS_RAGGED = {int(self._is_ragged)}, LINE_ROW_BIT = {tensor.line_row_bit};
  FUNCTION const u8* base(const Args& args) {{ return {self._base}; }}
  FUNCTION int rows(const Args& args) {{ return {rows}; }}
  FUNCTION int width(const Args& args) {{ return {width}; }}
  FUNCTION u32 offset(const Args& args, u32 row, u32 chunk) {{ return {offset}; }}
}};"""


def _run_stride(desc: MemoryDesc) -> int:
    """The elements from one run of a row to the next, or 0 if the row is not made of runs."""
    run, (stride, blocks) = RUN_CHUNKS * CHUNK_BYTES * 8 // desc.dtype.bits, desc.axes[-1]
    first, *others = merged((*blocks, Factor(2, stride)))
    if desc.dims[-1] == 1 or (first.stride == 1 and not others):
        return run
    return stride if blocks == ((run, 1),) else 0


def _batch_strides(desc: MemoryDesc) -> tuple[int, ...]:
    """A dim of 1 is broadcast, so it has a stride of 0."""
    batch = zip(desc.axes[:-2], desc.dims, strict=False)
    return tuple(desc.dtype.nbytes(axis.stride) // CHUNK_BYTES * (n > 1) for axis, n in batch)
