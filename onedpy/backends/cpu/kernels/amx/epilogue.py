"""The epilogue of a whole panel, which beside tiles can take as long as the products."""

from __future__ import annotations

from typing import Any

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.panels import PANEL
from onedpy.backends.cpu.kernels.rows import EpilogueKernel
from onedpy.backends.cpu.kernels.tensor import LANES, row_index
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import F32, I64, POINTER, Code, Value, vector
from onedpy.primitives import epilogue

_COLUMNS = range(0, PANEL, LANES)


def emit_epilogue(kernel: EpilogueKernel) -> Code:
    """The vector kernels' epilogue, to which it leaves a panel that has fewer columns."""
    code = Code(kernel.isa, (I64, I64, I64, I64, POINTER))
    first_row, rows, first_column, columns, sums = code.arguments

    def whole() -> None:
        for row in code.loop(0, rows):
            leading = row_index(code, first_row + row, len(kernel.dst.dims))
            _emit_row(kernel, leading, first_column, sums.at(row * kernel.pitch))

    def ragged() -> None:
        code.call_routine("ragged_epilogue", *code.arguments)

    code.branch(columns == PANEL, whole, ragged)
    return code


def _emit_row(kernel: EpilogueKernel, leading: list[Value], column: Value, sums: Value) -> None:
    """Treat the row as one long vector, so that its registers' instructions alternate.

    An activation is a long chain of dependent instructions, and a core overlaps few such chains
    if they follow one another.
    """
    code, dst = sums.code, kernel.dst
    indices = [[*leading, column + skip] for skip in _COLUMNS]

    def load(tensor: Any) -> Value:
        return _joined([tensor.load(code, index, LANES, kernel.element) for index in indices])

    value = sums.load(vector(kernel.source, PANEL)).to(kernel.element)
    value = epilogue.apply(kernel.stages, VectorMath(code), value, load)
    parts = [value.shuffle(range(skip, skip + LANES)) for skip in _COLUMNS]
    if kernel.element == F32:  # LLVM would move each chain down to its own store.
        parts = [part.opaque() for part in parts]
    for index, part in zip(indices, parts, strict=True):
        dst.store_bits(code, index, LANES, formats.encode(part, dst.dtype))


def _joined(parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)
