"""One column-major BLAS call, and memory descriptors viewed as its matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onedpy.backends.blas.mode import Mode
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Tag, round_up
from onedpy.primitives.epilogue import EltwiseStage
from onedpy.primitives.operand import Operand

COLUMN_MAJOR = "col"

A, B, D = range(3)
"""The roles of a call's operands. After their batch dims, they are [m, k], [n, k] and [m, n].

A row-major dst is column-major dstᵀ = weightsᵀ × srcᵀ, so A is weightsᵀ, B is src and D is dstᵀ.
"""


@dataclass(frozen=True)
class Matrix:
    """A matrix at `addresses[name]`, as it is stored. Strides count elements."""

    name: str
    dtype: DataType
    rows: int
    cols: int
    ld: int
    order: str = COLUMN_MAJOR
    transposed: bool = False
    """Whether the call uses its transpose."""
    batch_stride: int = 0


@dataclass(frozen=True)
class Epilogue:
    """D = activation(a_scales × b_scales × AB + beta × addend + bias).

    Each vector is contiguous, and shared by the whole batch.
    """

    a_scales: Operand | None = None
    """One value, or one for each row of D."""
    b_scales: Operand | None = None
    """One value, or one for each column of D."""
    addend: str | None = None
    """The name of C, whose type and layout are D's. For a sum post-op it is D's own."""
    beta: float = 0.0
    bias: Operand | None = None
    """One value for each row of D."""
    activation: EltwiseStage | None = None


@dataclass(frozen=True)
class Gemm:
    """D [m, n] = epilogue(op(A) [m, k] × op(B) [k, n]), for each of `batch` matrices."""

    mode: Mode
    a: Matrix
    b: Matrix
    d: Matrix
    batch: int = 1
    epilogue: Epilogue = field(default_factory=Epilogue)
    block_scales: tuple[str, str] | None = None
    """The names of the block scales of A and B, which are in the layouts that the mode requires."""
    address_alignment: int = 16
    """The bytes that the addresses of A, B, C and D are multiples of."""
    split_bytes: int = 0
    """The most workspace that split-K may need, however the batch dims are mapped to calls."""

    @property
    def m(self) -> int:
        return self.d.rows

    @property
    def n(self) -> int:
        return self.d.cols

    @property
    def k(self) -> int:
        return self.a.rows if self.a.transposed else self.a.cols

    def is_aligned(self, size: int) -> bool:
        """Whether every column of every matrix starts and ends at a multiple of `size` bytes."""
        return self.address_alignment % size == 0 and not any(
            count % elements(size, matrix.dtype)
            for matrix in (self.a, self.b, self.d)
            for count in (matrix.rows, matrix.ld, matrix.batch_stride)
        )


def elements(alignment: int, dtype: DataType) -> int:
    """The fewest elements that fill a multiple of `alignment` bytes."""
    return max(1, 8 * alignment // dtype.bits)


def padded(dims: Sequence[int], extents: Sequence[int], dtype: DataType, tag: Tag) -> MemoryDesc:
    """Dense matrices in a 2-D layout, with zeros from their dims up to `extents`."""
    whole = MemoryDesc((*dims[:-2], *extents), dtype, tag.take([*[None] * len(dims[:-2]), 0, 1]))
    if whole.dims == tuple(dims):
        return whole
    return MemoryDesc.from_axes(dims, dtype, whole.axes, padded_dims=whole.padded_dims)


def stride(desc: MemoryDesc, axis: int, extent: int) -> int | None:
    """The stride of an axis's first `extent` indices: 0 for one index, None if not uniform."""
    factors = desc.axes[axis].factors(extent)
    return None if len(factors) > 1 else factors[0].stride if factors else 0


def batch_strides(desc: MemoryDesc) -> list[int | None]:
    return [stride(desc, axis, extent) for axis, extent in enumerate(desc.dims[:-2])]


def column_major(operand: Operand, rows: int, cols: int, alignment: int = 1) -> Matrix | None:
    """The last two dims as a matrix of these extents, if they are one. Padding counts as values."""
    desc, unit = operand.desc, elements(alignment, operand.dtype)
    if desc.padded_dims[-2] < rows or desc.padded_dims[-1] < cols:
        return None
    ld = stride(desc, -1, cols) if cols > 1 else round_up(rows, unit)
    if (rows > 1 and stride(desc, -2, rows) != 1) or ld is None or ld < rows:
        return None
    if any(step is None or step % unit for step in (rows, ld, *batch_strides(desc))):
        return None
    return Matrix(operand.name, operand.dtype, rows, cols, ld)


def tiled(operand: Operand, rows: int, cols: int, order: str) -> Matrix | None:
    """The last two dims as a matrix in one of cuBLASLt's tiled orders, if they are in it."""
    expected = MemoryDesc(operand.dims, operand.dtype, order)
    if operand.desc != expected:
        return None
    return Matrix(operand.name, operand.dtype, rows, cols, expected.axes[-1].stride, order)
