"""The lowered problems that have no kernels of their own: each is a few others, over views."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from onedpy.primitives.attr import Attr
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Problem

MAX_TERMS = 8
"""The most sources that one kernel adds up. More would exhaust its parameters."""


@dataclass(frozen=True, kw_only=True)
class Concat(Problem):
    """dst = epilogue(the dequantised src and `others`, one after another along `axis`)."""

    kind: ClassVar[str] = "concat"

    others: tuple[Quantized, ...]
    axis: int

    @property
    def inputs(self) -> tuple[Quantized, ...]:
        return self.src, *self.others


@dataclass(frozen=True, kw_only=True)
class LongSum(Problem):
    """An Elementwise whose stages add more than MAX_TERMS sources."""

    kind: ClassVar[str] = "long_sum"


@dataclass(frozen=True, kw_only=True)
class Shuffle(Problem):
    """dst = epilogue(dequantised src, whose `axis` is taken as `groups` rows and transposed)."""

    kind: ClassVar[str] = "shuffle"

    axis: int
    groups: int


@dataclass(frozen=True, kw_only=True)
class ChannelNorm(Problem):
    """A Norm of each of `groups` runs of channels, over all pixels, for src of [N, C, *spatial]."""

    kind: ClassVar[str] = "channel_norm"

    groups: int
    spans_batch: bool
    """Whether all the samples share their statistics."""
    eps: float
    batch_invariant: bool


@dataclass(frozen=True, kw_only=True)
class InnerProduct(Problem):
    """A Matmul of src [N, IC, *spatial] by weights [OC, IC, *spatial], to a dst of [N, OC].

    Scales that are the same for every term of a sum are the first stages.
    """

    kind: ClassVar[str] = "inner_product"

    weights: Quantized
    attr: Attr = field(default_factory=Attr)

    @property
    def inputs(self) -> tuple[Quantized, ...]:
        return self.src, self.weights


def order_of_terms(operand: Operand) -> list[int]:
    """The dims that an inner product sums over, from the outermost in this operand's layout."""
    desc = operand.desc

    def step(d: int) -> int:
        factors = desc.axes[d].factors(desc.dims[d])
        return factors[0].stride if factors else 0

    return sorted(range(1, desc.rank), key=lambda d: -step(d))
