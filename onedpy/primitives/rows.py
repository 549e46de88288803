"""The lowered problems that reduce rows, where a *row* is the elements along some axes."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import ClassVar

from onedpy.memory.dtypes import DataType
from onedpy.primitives.epilogue import BinaryStage, Stage, value
from onedpy.primitives.formulas import Math, Value
from onedpy.primitives.operand import Operand, mapped
from onedpy.primitives.problem import Arithmetic, Elementwise, Problem
from onedpy.primitives.views import NoView, merge

NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")
REDUCTIONS = ("max", "min", "sum", "mul", "mean", *NORMS)


@dataclass(frozen=True, kw_only=True)
class Rows(Problem):
    """What softmax, norms and reductions share. src may be dst itself, element for element."""

    axes: tuple[int, ...]
    """The dims of src that a row runs along, in rising order."""
    batch_invariant: bool = False
    """Whether the order of a row's sums must not depend on the number of rows."""

    @property
    def length(self) -> int:
        """The elements of one row."""
        return math.prod(self.src.desc.dims[d] for d in self.axes)

    @property
    def count(self) -> int:
        """The number of rows."""
        return math.prod(n for d, n in enumerate(self.src.desc.dims) if d not in self.axes)

    @property
    def prologue(self) -> tuple[Stage, ...]:
        """The stages between the dequantised src and the values that are reduced."""
        return ()

    @property
    def arithmetic(self) -> Arithmetic:
        return super().arithmetic.inexact


@dataclass(frozen=True, kw_only=True)
class Softmax(Rows):
    """dst = epilogue(softmax or log-softmax of each row). A row that is all −∞ gives NaN."""

    kind: ClassVar[str] = "softmax"

    log: bool = False


@dataclass(frozen=True, kw_only=True)
class Norm(Rows):
    """dst = epilogue((x − mean) / √(variance + eps)) for each row of x = src + residual.

    γ and β are the first stages. x is not rounded, although `residual_dst` gets it in its own type.
    That output may be `residual` or src itself, element for element.
    """

    kind: ClassVar[str] = "norm"

    eps: float
    rms: bool = False
    """Whether the mean is taken to be 0."""
    residual: Operand | None = None
    residual_dst: Operand | None = None

    @property
    def prologue(self) -> tuple[Stage, ...]:
        return (BinaryStage("add", self.residual),) if self.residual else ()

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return *super().outputs, *filter(None, [self.residual_dst])

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *super().operands, *filter(None, [self.residual, self.residual_dst])

    @property
    def arithmetic(self) -> Arithmetic:
        is_double = self.residual and self.residual.dtype is DataType.f64
        return Arithmetic.DOUBLE if is_double else super().arithmetic


@dataclass(frozen=True, kw_only=True)
class ImageNorm(Norm):
    """A norm of [N, groups, channels of a group, pixels], along the last two dims and perhaps N.

    It is a Norm like any other. But its rows are few and long, and with channels last they are
    short runs that interleave, so an engine may prefer to find all the statistics first.
    """

    @property
    def interleaved(self) -> Elementwise | None:
        """The epilogue, over [N, channels, pixels], if src has several groups' channels last."""
        dims, strides = self.src.desc.dims, self.src.desc.strides
        if strides and strides[1] == dims[2] and dims[1] > 1 and self.length > dims[2]:
            whole = Elementwise(
                src=self.src, dst=self.dst, stages=self.stages, dynamic=self.dynamic
            )
            with contextlib.suppress(NoView):
                return mapped(whole, merge((1, 2), dims))
        return None


@dataclass(frozen=True, kw_only=True)
class Reduction(Rows):
    """dst = epilogue(`finish` of a row's `term`s, which `combine` joins). dst has 1 in `axes`."""

    kind: ClassVar[str] = "reduction"

    alg: str
    p: float = 2.0
    eps: float = 0.0

    @property
    def arithmetic(self) -> Arithmetic:
        """Sums and extremes of bare integers are exact."""
        arithmetic = super(Rows, self).arithmetic
        return arithmetic if self.alg in ("max", "min", "sum") else arithmetic.inexact

    @property
    def identity(self) -> float:
        """The total of no terms."""
        if self.arithmetic is Arithmetic.INTEGER:
            return {"max": -(2**62), "min": 2**62}.get(self.alg, 0)
        return {"max": -math.inf, "min": math.inf, "mul": 1.0}.get(self.alg, 0.0)

    def term(self, m: Math, x: Value) -> Value:
        if self.alg not in NORMS:
            return x
        return m.abs(x) if self.p == 1 else x * x if self.p == 2 else m.pow(m.abs(x), self._p(m))

    def combine(self, m: Math, a: Value, b: Value) -> Value:
        """The total of two totals. Unlike `fmax` and `fmin`, it keeps NaN."""
        if self.alg in ("max", "min"):
            better = m.where(m.compare(a, ">" if self.alg == "max" else "<", b), a, b)
            return m.where(m.compare(a, "!=", a), a, better)
        return a * b if self.alg == "mul" else a + b

    def finish(self, m: Math, total: Value, length: Value) -> Value:
        """The result. `length` is `self.length` as a value, so a kernel can read it at run time."""
        if self.alg not in NORMS:
            return total / length if self.alg == "mean" else total
        eps = value(m, self.eps)
        if self.alg.endswith("max"):
            total = m.where(m.compare(total, "<", eps), eps, total)
        else:
            total = total + eps
        if "power" in self.alg or self.p == 1:
            return total
        return m.sqrt(total) if self.p == 2 else m.pow(total, 1.0 / self._p(m))

    def _p(self, m: Math) -> Value:
        return value(m, self.p)
