"""Gives a GEMM kernel's pointers, strides and scalars their slots, before any source is printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onedpy.backends.gpu.arguments import IN_STRUCT, KernelArguments
from onedpy.backends.gpu.gemm.architecture import CHUNK_BYTES
from onedpy.backends.gpu.gemm.epilogue import Epilogue
from onedpy.backends.gpu.gemm.mainloop import MainloopKind
from onedpy.backends.gpu.printer import C_TYPES, Expr, decode
from onedpy.primitives.formulas import Scalar
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Unfolding


class Accessor(NamedTuple):
    """An operand as a kernel finds it: by C expressions in the kernel's arguments."""

    operand: Operand
    pointer: str
    batch_index: Mapping[int, Expr]
    strides: Mapping[int, Any]
    """The outer stride of each axis that the kernel indexes."""
    masks: Mapping[int, Expr]
    """For each blocked axis, a factor of the index, which is 0 if the dim turns out to be 1."""

    def offset(self, row: str, column: str) -> Expr:
        """The offset of the element that serves a row and column of the matrix numbered `batch`."""
        index = {**self.batch_index, -2: Expr(row), -1: Expr(column)}
        offset: Any = Expr("0")
        for d, stride in self.strides.items():
            at = index[d] // self.operand.group(d) * self.masks.get(d, 1)
            offset += self.operand.desc.axes[d]._replace(stride=stride).offset(at)
        return Expr(str(offset))


class RowGather(NamedTuple):
    """How a kernel finds the row of src for its variable `row`."""

    token: str
    tokens: Expr
    pointer: str
    pitch: Expr
    """The bytes between rows."""


class GemmArguments:
    """Everything that generated code reads at run time, so that the source depends on no size.

    `batch_strides` has, for src and the weights, the distance between matrices along each batch
    dim, in the unit by which the kernel loads them.
    """

    def __init__(self, epilogue: Epilogue, batch_strides: Mapping[str, Sequence[int]]) -> None:
        problem, self._patterns = epilogue.problem, epilogue.patterns
        self.slots = KernelArguments(IN_STRUCT)
        self._batch_index = self._unravel_batch(problem.batch)
        self.batch_offsets = {
            name: self._batch_offset(name, strides) for name, strides in batch_strides.items()
        }
        self.expert_offsets = self.slots.pointer(problem.offsets) if problem.offsets else None
        self.gather: RowGather | None = None
        if rows := problem.src_rows:
            src, slots = problem.src.data, self.slots
            index = (
                f"{slots.pointer(rows)}, row * {slots.size('src_rows', rows.desc.axes[0].stride)}"
            )
            self.gather = RowGather(
                str(decode(f"load_{rows.dtype.bits}({index})", rows.dtype, "i64")),
                slots.size("tokens", src.dims[-2]),
                slots.pointer(src),
                slots.size("src_pitch", src.dtype.nbytes(src.desc.axes[-2].stride)),
            )

        self.image = self._image(problem.unfolding) if problem.unfolding else {}
        """The sizes of an implicit GEMM's image, by name: one for each spatial dim, or just one."""

        self.mainloop_operands: dict[str, Accessor] = {}
        """The scales and zero points that the mainloop applies."""
        if epilogue.mainloop.kind is not MainloopKind.DIRECT:
            operands = {
                "SrcScales": problem.src.scales,
                "SrcZeros": problem.src.zero_points,
                "WeightsScales": problem.weights.scales,
                "WeightsZeros": problem.weights.zero_points,
            }
            self.mainloop_operands = {name: self._accessor(o) for name, o in operands.items() if o}

        self.epilogue_operands = [self._accessor(operand) for operand in epilogue.operands]
        self.dst = self._accessor(problem.dst.data, reaches_padding=bool(epilogue.blocked_axis))
        scales = problem.dst.scales if problem.dynamic else None
        self.dynamic_scales = self._accessor(scales) if scales else None
        real = C_TYPES[problem.arithmetic]
        self._scalars = {id(x): self.slots.scalar(x, real) for x in epilogue.scalars()}

    def scalar(self, number: Scalar, ctype: str) -> Expr:
        """The argument for one of the epilogue's scalars, which all have the epilogue's type."""
        return self._scalars[id(number)]

    def _image(self, unfolding: Unfolding) -> dict[str, list[Expr]]:
        image, window, _ = unfolding
        pitches = [image.dtype.nbytes(axis.stride) // CHUNK_BYTES for axis in image.desc.axes]
        sizes = {
            "extent": image.dims[2:],
            "outputs": window.outputs(image.dims[2:]),
            "pitch": pitches[2:],
            "image_pitch": pitches[:1],
            **{key: [getattr(s, key) for s in window] for key in ("stride", "dilation", "before")},
        }
        return {
            key: [self._u32(("image", key, d), size) for d, size in enumerate(each)]
            for key, each in sizes.items()
        }

    def _unravel_batch(self, extents: Sequence[int]) -> dict[int, Expr]:
        """The kernel's variable `batch` as an index along each batch dim that is not 1."""
        axes, index, rest = self._patterns.batch_axes, {}, Expr("u32(batch)")
        for d in reversed(axes[1:]):
            extent = self._u32(("batch", d), extents[d])
            index[d], rest = rest % extent, rest // extent
        return index | dict.fromkeys(axes[:1], rest)

    def _batch_offset(self, name: str, strides: Sequence[int]) -> str:
        index = self._batch_index.items()
        terms = (f"{i} * {self._u32((name, 'batch', d), strides[d])}" for d, i in index)
        return " + ".join(terms) or "0"

    def _accessor(self, operand: Operand, *, reaches_padding: bool = False) -> Accessor:
        """An operand is broadcast along its dims of 1, unless their padding is to be reached."""
        strides: dict[int, Any] = {}
        masks = {}
        for d in (*self._batch_index, -2, -1):
            axis = operand.desc.axes[d]
            if reaches_padding:
                strides[d] = self.slots.size((operand.name, d), axis.stride)
                continue
            if not self._patterns.varies(operand, d):
                continue
            if axis.blocks:
                masks[d] = self._u32((operand.name, "varies", d), operand.varies(d))
            if d == -1 and self._patterns.is_contiguous(operand):
                strides[d] = 1
                continue
            strides[d] = self.slots.size((operand.name, d), axis.stride * operand.varies(d))
            if d < 0 and axis.stride < 2**32:  # A 32-bit stride makes the product one instruction.
                strides[d] = Expr(f"u64(u32({strides[d]}))")
        return Accessor(operand, self.slots.pointer(operand), self._batch_index, strides, masks)

    def _u32(self, key: tuple[object, ...], value: int) -> Expr:
        return Expr(f"u32({self.slots.size(key, value)})")
