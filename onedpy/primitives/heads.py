"""The lowered problems that work on a transformer's heads: attention and rotary embedding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from onedpy.primitives.attr import Attr
from onedpy.primitives.epilogue import value
from onedpy.primitives.formulas import Math, Value
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Problem

MAX_HEAD_SIZE = 1024


@dataclass(frozen=True, kw_only=True)
class Attention(Problem):
    """dst = epilogue(softmax(`score`(src @ keyᵀ) + mask) @ value), where src is the query.

    A batch has `key_lengths[b]` keys, which kernels clamp to 0 … Sk. What lies past them in key,
    value, their scales and the mask must not reach dst. Query i has the *position* i + length − Sq,
    or i if `causal` is "top_left". If `causal` is set, it sees key j only if j ≤ position and
    j > position − window. A query whose scores are all −∞, or that sees no key, gives zeros.
    """

    kind: ClassVar[str] = "attention"

    key: Quantized
    value: Quantized
    scale: float
    causal: str | None = None
    window: int | None = None
    softcap: float | None = None
    mask: Operand | None = None
    sinks: Operand | None = None
    """[1, H, 1, 1]: the score of one more key, which every query sees and whose value is 0."""
    key_lengths: Operand | None = None
    """[B, 1, 1, 1] of s32."""
    attr: Attr = field(default_factory=Attr)
    """Only its modes matter here."""

    @property
    def inputs(self) -> tuple[Quantized, ...]:
        return self.src, self.key, self.value

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *super().operands, *filter(None, [self.mask, self.sinks, self.key_lengths])

    @property
    def arithmetic(self) -> Arithmetic:
        return super().arithmetic.inexact

    @property
    def group(self) -> int:
        """How many neighbouring query heads share one head of key and value."""
        return self.src.desc.dims[1] // self.key.desc.dims[1]

    @property
    def rows(self) -> int:
        """The queries of all the heads that share one head of key and value."""
        return self.group * self.src.desc.dims[2]

    def score(self, m: Math, product: Value) -> Value:
        """The score of a query and a key, before the mask is added."""
        scaled = product * value(m, self.scale)
        if self.softcap is None:
            return scaled
        return value(m, self.softcap) * m.tanh(scaled / value(m, self.softcap))


@dataclass(frozen=True, kw_only=True)
class Rotary(Problem):
    """dst = epilogue(src with pairs of each row turned), where (a, b) → (ac − bs, bc + as).

    Pair i is the elements i and i + `pairs`, or with `interleaved` 2i and 2i + 1. Those after the
    last pair are not turned. src may be dst itself, so a pair is read before any of it is written.
    """

    kind: ClassVar[str] = "rotary"

    cos: Operand
    sin: Operand
    """With `positions`, each is [1, …, P, pairs]. Otherwise it broadcasts against src's rows."""
    positions: Operand | None = None
    """[…, 1]: each row's row of the tables. One that is not from 0 to P − 1 gives c = s = 0."""
    interleaved: bool = False

    @property
    def pairs(self) -> int:
        return self.cos.dims[-1]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *super().operands, self.cos, self.sin, *filter(None, [self.positions])

    @property
    def arithmetic(self) -> Arithmetic:
        return super().arithmetic.inexact
