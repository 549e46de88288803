"""A convolution's epilogue.

Beside a K of 64 channels it can take as long as the products. So unlike the matmul's, it finds
each operand's address once for a row, or once for the block if all the rows share the operand.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.convolution.sweep import Sliding
from onedpy.backends.cpu.kernels.panels import PANEL, WORD
from onedpy.backends.cpu.kernels.rows import EpilogueKernel
from onedpy.backends.cpu.kernels.tensor import LANES, Access, Dim, Tail, Tensor, moved
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import F64, I64, POINTER, Code, Index, Value, vector
from onedpy.primitives import epilogue


@dataclass(frozen=True)
class PixelEpilogue:
    kernel: EpilogueKernel
    sliding: Sliding
    shared: frozenset[str]  # They name the operands that are the same for every pixel.
    subtracts_blank_row: bool


def emit_epilogue(finishing: PixelEpilogue) -> Code:
    """Apply the epilogue to a block of sums that is still in the cache, and store it in dst."""
    kernel, sliding = finishing.kernel, finishing.sliding
    code = Code(kernel.isa, (I64, I64, I64, POINTER, POINTER))
    rows, first_column, columns, table, sums = code.arguments
    width, origin = 8 if kernel.source == F64 else WORD, [0] * (2 + sliding.rank)
    operands: tuple[Any, ...] = epilogue.operands(kernel.stages)
    shared = {t: t.pinned(code, origin) for t in operands if t.name in finishing.shared}
    scalars = {t: t.load(code, origin, LANES, kernel.element) for t in shared if _is_scalar(t)}

    def finish(lines: dict[Any, Tensor], row: Value, column: Value, count: Index) -> None:
        def sums_of(row: Value) -> Value:
            return sums.at(row * kernel.pitch + column * width).load(vector(kernel.source, LANES))

        def load(tensor: Any) -> Any:
            if tensor in scalars:
                return scalars[tensor]
            return lines[tensor].load(code, index, count, kernel.element)

        index = moved(origin, -1, first_column + column)
        value = sums_of(row) - sums_of(rows) if finishing.subtracts_blank_row else sums_of(row)
        value = epilogue.apply(kernel.stages, VectorMath(code), value.to(kernel.element), load)
        lines[kernel.dst].store_bits(code, index, count, formats.encode(value, kernel.dst.dtype))

    for row in code.loop(0, rows):
        pixel: list[Index] = [*sliding.pixel(table, row), 0]
        own = {t: t.pinned(code, pixel) for t in (*operands, kernel.dst) if t not in shared}
        for column in code.loop(0, columns & -LANES, LANES):
            for line in own.values():
                line.prefetch(code, moved(origin, -1, first_column + column + PANEL))
            finish(shared | own, row, column, LANES)
        with code.when(columns % LANES != 0):
            finish(shared | own, row, columns & -LANES, Tail.of(columns))
    return code


def _is_scalar(tensor: Tensor) -> bool:
    return tensor.access is Access.UNIFORM and tensor.dims[-1] == Dim(1, ())
