"""Local response normalisation."""

from __future__ import annotations

from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import equal_dims, integer, one_of, real
from onedpy.primitives.epilogue import parameter
from onedpy.primitives.formulas import Scalar
from onedpy.primitives.geometry import MAX_EXTENT, MAX_SPATIAL_RANK, Slide
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.taps import Sliding
from onedpy.primitives.windows import CHANNELS, USUAL_BETA, Lrn
from onedpy.runtime.engine import Engine

ALGORITHMS = ("across_channels", "within_channel")


class LrnOptions(NamedTuple):
    alg: str
    size: int
    alpha: float
    beta: float
    k: float

    @classmethod
    def of(cls, alg: object, size: object, alpha: object, beta: object, k: object) -> LrnOptions:
        """From the keywords of `lrn_pd`."""
        numbers = real("alpha", alpha), real("beta", beta), real("k", k)
        return cls(one_of("alg", alg, ALGORITHMS), integer("size", size, 1, MAX_EXTENT), *numbers)


class LrnOperation(Operation):
    name = "lrn"
    has_images = True
    table = (Argument("src"), Argument("dst", Role.OUTPUT, layout_like="src"))
    options: LrnOptions

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "src", "dst")
        rank = len(dims["src"])
        if not 0 <= rank - 2 <= MAX_SPATIAL_RANK:
            raise InvalidArgument(
                f"src has {rank} dims: it must be [N, C] and up to {MAX_SPATIAL_RANK} spatial dims"
            )

    def lower(self, descs: Descs) -> Lrn:
        (alg, size, alpha, beta, k), rank = self.options, descs["src"].rank
        dims = [CHANNELS] if alg == "across_channels" else range(CHANNELS + 1, rank)
        half = (size - 1) // 2
        window = Sliding(Slide(2 * half + 1, before=half, after=half))
        return Lrn(
            **self.src_to_dst(descs),
            taps=tuple(window if d in dims else None for d in range(rank)),
            batch_invariant=self.attr.batch_invariant,
            k=Scalar(k),
            scale=Scalar(alpha / size ** len(dims)),
            power=-beta if beta == USUAL_BETA else parameter(-beta),
        )


def lrn_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    alg: str = "across_channels",
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = USUAL_BETA,
    k: float = 1.0,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(x × (k + alpha × mean of x² around x)^−beta), for each x of src.

    Args:
        engine: The engine to run on.
        src_md: "src", [N, C, *spatial], with up to 3 spatial dims. "any" gives channels last.
        dst_md: "dst", with src's dims.
        attr: Scales and zero points of "src" and "dst", and post-ops.
        alg: The mean is over `size` channels with across_channels, and over `size` pixels along
            each spatial dim with within_channel. What lies outside src counts as 0.
        size: The window reaches (size − 1) // 2 to either side. So an even one sums a square fewer
            than it divides by, as in oneDNN.
        alpha, beta, k: The formula's numbers.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: `alg` is unknown, or the dims or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, x, y = od.Engine("cpu"), np.float32([[1, 1, 0]]), np.empty((1, 3), "f4")
    >>> desc = od.MemoryDesc(x.shape, "f32")
    >>> lrn = od.lrn_pd(engine, desc, desc, size=3, alpha=3, beta=1, k=2).create()
    >>> lrn.execute(od.Stream(engine), {"src": x, "dst": y})
    >>> y.tolist()
    [[0.25, 0.25, 0.0]]
    """
    options = LrnOptions.of(alg, size, alpha, beta, k)
    return describe(engine, LrnOperation(attr, options, src=src_md, dst=dst_md), impl)
