"""Reduction: the sum, product, mean, extreme or norm along any axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import one_of, real
from onedpy.primitives.epilogue import parameter
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.rows import NORMS, REDUCTIONS, Reduction
from onedpy.runtime.engine import Engine


class ReductionOptions(NamedTuple):
    alg: str
    p: float
    eps: float

    @classmethod
    def of(cls, alg: str, p: object, eps: object, aliases: Mapping[str, str]) -> ReductionOptions:
        """From the keywords of `reduction_pd`, where `aliases` gives algorithms further names."""
        name = one_of("alg", alg, (*aliases, *REDUCTIONS))
        options = cls(aliases.get(name, name), real("p", p, least=1), real("eps", eps, least=0))
        if options.alg not in NORMS and (options.p, options.eps) != (2, 0):
            raise InvalidArgument(f"p and eps belong to the norms, and alg is {alg!r}")
        return options


class ReductionOperation(Operation):
    name = "reduction"
    table = (Argument("src"), Argument("dst", Role.OUTPUT, layout_like="src"))
    options: ReductionOptions

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(d for d, extent in enumerate(self.tensors["dst"].dims) if extent == 1)

    def check(self, dims: Dims) -> None:
        src, dst = dims["src"], dims["dst"]
        kept = (d for d in range(len(dst)) if d not in self.axes)
        if len(src) != len(dst) or any(src[d] != dst[d] for d in kept):
            raise InvalidArgument(f"dst {dst} must have src's dims {src}, with 1 where it reduces")

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        for d, tie in enumerate(super().tied_dims()):
            yield [("src", d)] if d in self.axes else tie

    def lower(self, descs: Descs) -> Reduction:
        return Reduction(
            **self.src_to_dst(descs),
            axes=self.axes,
            batch_invariant=self.attr.batch_invariant,
            alg=self.options.alg,
            p=parameter(self.options.p),
            eps=parameter(self.options.eps),
        )


def reduction_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    alg: str,
    p: float = 2,
    eps: float = 0,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(alg(src)), along the dims where dst has 1.

    Args:
        engine: The engine to run on.
        src_md: "src".
        dst_md: "dst", with src's dims, except for 1 in those that are reduced.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes.
        alg: max, min, sum, mul or mean, each of which keeps NaN. Or, with T = Σ |x|ᵖ, one of
            norm_lp_max, max(T, eps)^(1/p); norm_lp_sum, (T + eps)^(1/p); and norm_lp_power_p_max
            and norm_lp_power_p_sum, which are those without the root.
        p, eps: A norm's power, from 1 up, and its eps. The other algorithms take neither.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: `alg` is unknown, or the dims or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, x, y = od.Engine("cpu"), np.float32([[3, 4], [6, 8]]), np.empty((2, 1), "f4")
    >>> descs = od.MemoryDesc(x.shape, "f32"), od.MemoryDesc(y.shape, "f32")
    >>> length = od.reduction_pd(engine, *descs, alg="norm_lp_sum").create()
    >>> length.execute(od.Stream(engine), {"src": x, "dst": y})
    >>> y.tolist()
    [[5.0], [10.0]]
    """
    options = ReductionOptions.of(alg, p, eps, aliases={})
    return describe(engine, ReductionOperation(attr, options, src=src_md, dst=dst_md), impl)
