"""The lowered problems that read or write indices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from onedpy.memory.dtypes import DataType
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Arithmetic, Matmul, Problem


@dataclass(frozen=True, kw_only=True)
class Gather(Problem):
    """dst[i] = epilogue(Σⱼ factors[i, j] × dequantised src[indices[i, j]]), added in order of j.

    An index that is not a row of src adds nothing. `indices` and `factors` have two dims, and any
    dims of src and dst before their last two are 1.
    """

    kind: ClassVar[str] = "gather"

    indices: Operand
    factors: Operand | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*super().operands, self.indices, *filter(None, [self.factors]))

    @property
    def arithmetic(self) -> Arithmetic:
        arithmetic = super().arithmetic
        if not self.factors or arithmetic is Arithmetic.DOUBLE:
            return arithmetic
        return Arithmetic.DOUBLE if self.factors.dtype is DataType.f64 else Arithmetic.SINGLE

    @property
    def is_copy(self) -> bool:
        changes = self.epilogue or self.factors or self.indices.varies(1) or not self.src.is_bare
        return self.src.dtype is self.dst.dtype and not changes


@dataclass(frozen=True, kw_only=True)
class Scatter(Problem):
    """dst[…, indices[…, i], :] = epilogue(dequantised src[…, i, :]), and nothing else is written.

    An index that is not a row of dst drops its row. `indices` is […, 1]. It and the stages'
    operands broadcast against src, while dst's scales and zero points go by dst's own rows.
    """

    kind: ClassVar[str] = "scatter"

    indices: Operand
    in_order: bool = False
    """Whether the last of the rows with one index must be the one that is kept."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *super().operands, self.indices

    @property
    def is_copy(self) -> bool:
        return self.src.dtype is self.dst.dtype and self.src.is_bare and not self.epilogue


@dataclass(frozen=True, kw_only=True)
class TopK(Problem):
    """dst = epilogue(the largest of each row of dequantised src), and `indices` their columns."""

    kind: ClassVar[str] = "top_k"

    indices: Operand
    softmax: str | None = None
    """With "all" or "top", the values become probabilities among the row or among themselves."""

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return *super().outputs, self.indices

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *super().operands, self.indices

    @property
    def arithmetic(self) -> Arithmetic:
        return super().arithmetic.inexact if self.softmax else super().arithmetic


@dataclass(frozen=True, kw_only=True)
class Route(Problem):
    """Sorts the choices in src by expert, as `route_pd` describes. dst has each choice's row."""

    kind: ClassVar[str] = "route"

    src_rows: Operand
    ends: Operand
    first: int

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.dst.data, self.src_rows, self.ends

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.src.data, *self.outputs


@dataclass(frozen=True, kw_only=True)
class RoutedMatmul(Problem):
    """A grouped matmul whose rows are gathered before it, combined after it, or both."""

    kind: ClassVar[str] = "routed_matmul"

    matmul: Matmul
    """It has a row for each routed row, also in the operands that are named as `gathered` are."""
    src_rows: Operand | None
    gathered: tuple[Operand, ...]
    """src, and those of its scales and zero points that each row has for itself."""
    combine: Gather | None
    """Its src is the matmul's dst."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        last = self.combine.operands if self.combine else ()
        return (*self.gathered, *filter(None, [self.src_rows]), *self.matmul.operands, *last)
