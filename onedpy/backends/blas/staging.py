"""Copies into scratch, for the tensors that a library cannot use in place."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from onedpy.backends.blas.gemm import (
    A,
    B,
    D,
    Matrix,
    column_major,
    elements,
    padded,
    tiled,
)
from onedpy.backends.blas.mode import BlockScales, Mode
from onedpy.execution.implementation import Step, dispatch
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME, Tag, ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.epilogue import EltwiseStage, Stage
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.runtime.device import Device

_EXTENTS = ((0, 2), (1, 2), (0, 1))
"""Which of m, n and k each role spans."""


class Shapes:
    """The extents and layouts that a mode asks for."""

    def __init__(self, mode: Mode, alignment: int) -> None:
        self.mode = mode
        self.alignment = alignment
        m, n, k = mode.multiples
        m = math.lcm(m, *(elements(alignment, dtype) for dtype in mode.outputs))
        k = math.lcm(k, *(elements(alignment, dtype) for dtype in mode.inputs))
        self._multiples = mode.multiples if mode.orders else (m, n, k)

    def multiples(self, role: int) -> list[int]:
        return [self._multiples[i] for i in _EXTENTS[role]]

    def extents(self, role: int, dims: Sequence[int]) -> list[int]:
        return list(map(round_up, dims[-2:], self.multiples(role)))

    def layout(self, role: int, dims: Sequence[int], dtype: DataType) -> MemoryDesc:
        """A layout for this role that `view` accepts."""
        if self.mode.orders:
            return MemoryDesc(dims, dtype, self.mode.orders[role])
        tag = Tag.plain((1, 0) if role == D else (0, 1))
        return padded(dims, dims[-2:] if RUNTIME in dims else self.extents(role, dims), dtype, tag)

    def scales_layout(self, role: int, dims: Sequence[int], scales: BlockScales) -> MemoryDesc:
        """The layout of the block scales, for an input of these dims."""

        def blocks(extents: Sequence[int]) -> list[int]:
            pairs = zip(extents, (scales.rows, scales.group), strict=True)
            return [n if n == RUNTIME else ceil_div(n, size) for n, size in pairs]

        extents = dims[-2:] if RUNTIME in dims else self.extents(role, dims)
        return padded((*dims[:-2], *blocks(dims[-2:])), blocks(extents), scales.dtype, scales.tag)

    def view(self, role: int, operand: Operand) -> Matrix | None:
        """The operand as the call sees it, if the call can use it."""
        mode = self.mode
        rows, cols = self.extents(role, operand.dims)
        if operand.dtype not in (mode.outputs if role == D else (mode.inputs[role],)):
            return None
        if mode.orders:
            matrix = tiled(operand, rows, cols, mode.orders[role])
        elif role != D and (matrix := column_major(operand.mT, cols, rows, self.alignment)):
            return self._if_dense(replace(matrix, transposed=role == A))
        elif role == D or not mode.k_major:
            matrix = self._if_dense(column_major(operand, rows, cols, self.alignment))
        return matrix and replace(matrix, transposed=role == B)

    def is_shape_independent(self, role: int, declared: MemoryDesc) -> bool:
        """Whether `view` gives a tensor the same verdict for all values of the runtime dims."""
        if declared.is_any:
            declared = self.layout(role, declared.dims, declared.dtype)
        if not declared.tag and any(axis.stride == RUNTIME for axis in declared.axes):
            return False
        unit = elements(self.alignment, declared.dtype)
        spans = zip(declared.dims[-2:], declared.axes[-2:], self.multiples(role), strict=True)
        return bool(self.mode.orders) or not any(
            dim == RUNTIME and (multiple > 1 or axis.blocks or (axis.stride == 1 and unit > 1))
            for dim, axis, multiple in spans
        )

    def _if_dense(self, matrix: Matrix | None) -> Matrix | None:
        return None if matrix and self.mode.dense and matrix.ld != matrix.rows else matrix


class Staging:
    """Collects a matmul's steps, and adds the copies that put tensors in a mode's layouts.

    With a `batch`, every input is copied, and broadcast to it. The roles in `shape_dependent` book
    their scratch even for a shape that does not use it, since a smaller shape might.
    """

    def __init__(
        self,
        device: Device,
        shapes: Shapes,
        scratch: Scratchpad,
        shape_dependent: Collection[int],
        batch: Sequence[int] | None,
    ) -> None:
        self.device = device
        self.shapes = shapes
        self.scratch = scratch
        self.shape_dependent = shape_dependent
        self.batch = batch
        self.steps: list[Step] = []

    def reorder(self, name: str, problem: Elementwise) -> None:
        self.steps += dispatch(self.device, problem, self.scratch.nested(name))

    def input(self, role: int, tensor: Quantized, stages: tuple[Stage, ...] = ()) -> Operand:
        """A tensor's dequantised values after `stages`: in place if possible, or else a copy."""
        data = tensor.data
        if self.batch is not None:
            data = _broadcast(data, (*self.batch, *data.dims[-2:]))
        layout = self.shapes.layout(role, data.dims, self.shapes.mode.inputs[role])
        is_usable = self.batch is None and tensor.is_bare and self.shapes.view(role, data)
        if is_usable and not stages:
            return self._in_place(role, "ab"[role], data, layout)
        return self._copy("ab"[role], replace(tensor, data=data), layout, stages)

    def block_scales(self, role: int, tensor: Quantized) -> Operand:
        wanted = self.shapes.mode.scales[role]
        assert tensor.scales and wanted
        layout = self.shapes.scales_layout(role, tensor.desc.dims, wanted)
        name = f"{'ab'[role]}_scales"
        if tensor.scales.desc == layout:
            return self._in_place(role, name, tensor.scales, layout)
        return self._copy(name, Quantized(_broadcast(tensor.scales, layout.dims)), layout)

    def ones(self, role: int, other: Operand) -> Operand:
        """One row of ones, whose product with the other input is its sums along K."""
        name, dims = f"{'ab'[role]}_ones", (*[1] * (other.desc.rank - 1), other.dims[-1])
        anything = Quantized(Operand(other.name, MemoryDesc(dims, "s8", strides=[0] * len(dims))))
        layout = self.shapes.layout(role, dims, DataType.s8)
        return self._copy(name, anything, layout, (EltwiseStage("linear", 0.0, 1.0),))

    def accumulator(self, name: str, dims: Sequence[int]) -> Operand:
        layout = self.shapes.layout(D, dims, self.shapes.mode.accumulator)
        return Operand.book(self.scratch, name, layout)

    def _in_place(self, role: int, name: str, operand: Operand, layout: MemoryDesc) -> Operand:
        if role in self.shape_dependent:
            self.scratch.book(name, layout.size)
        return operand

    def _copy(
        self, name: str, tensor: Quantized, layout: MemoryDesc, stages: tuple[Stage, ...] = ()
    ) -> Operand:
        staged = Operand.book(self.scratch, name, layout)
        self.reorder(name, Elementwise(src=tensor, dst=Quantized(staged), stages=stages))
        return staged


def _broadcast(operand: Operand, dims: Sequence[int]) -> Operand:
    return Operand(operand.name, operand.desc.broadcast_to(dims))
