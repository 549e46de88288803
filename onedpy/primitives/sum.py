"""Sum: tensors of equal dims, each multiplied by a number, and added."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import equal_dims, real
from onedpy.primitives.composite import MAX_TERMS, LongSum
from onedpy.primitives.epilogue import BinaryStage, EltwiseStage, Stage, parameter
from onedpy.primitives.operation import Descs, Dims
from onedpy.primitives.problem import Elementwise, Problem
from onedpy.primitives.sources import ManySources, checked_sources
from onedpy.primitives.views import with_flat_images
from onedpy.runtime.engine import Engine


class SumOperation(ManySources):
    name = "sum"
    runs_in_place = True
    options: tuple[float, ...]

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "dst", *self.sources)

    def lower(self, descs: Descs) -> Problem:
        first, *factors = map(parameter, self.options)
        stages: list[Stage] = [] if first == 1 else [EltwiseStage("linear", first)]
        for name, factor in zip(self.sources[1:], factors, strict=True):
            term = self.quantized(name, descs)
            stages.append(BinaryStage("add", term.data, term.scales, term.zero_points, factor))
        kind = Elementwise if len(self.options) <= MAX_TERMS else LongSum
        return with_flat_images(kind(**self.src_to_dst(descs, *stages)))


def checked_factors(scales: object, count: int) -> tuple[float, ...]:
    if scales is None:
        return (1.0,) * count
    factors = tuple(scales) if isinstance(scales, Iterable) else ()
    if len(factors) != count:
        raise InvalidArgument(f"scales must have a number for each of {count} sources: {scales!r}")
    return tuple(real("each of scales", factor) for factor in factors)


def sum_pd(
    engine: Engine,
    src_mds: Sequence[MemoryDesc],
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    scales: Sequence[float] | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(Σ scales[i] × source i), in f32 unless a tensor is f64.

    Args:
        engine: The engine to run on.
        src_mds: "src", "src_1", "src_2" and so on, with dst's dims, each of any type and layout.
        dst_md: "dst". It may be a source itself, in the same layout and type. A layout of "any",
            here or in a source, follows the first tensor that has one.
        attr: Scales and zero points of each source and of "dst", post-ops, and modes.
        scales: A fixed number for each source, which is 1 by default. It multiplies the values
            that the source's scales and zero points in `attr` give.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, `scales` or the attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, desc, x = od.Engine("cpu"), od.MemoryDesc((2,), "f32"), np.float32([1, 2])
    >>> blend = od.sum_pd(engine, [desc, desc], desc, scales=[10, 0.5]).create()
    >>> blend.execute(od.Stream(engine), {"src": x, "src_1": np.float32([4, 8]), "dst": x})
    >>> x.tolist()
    [12.0, 24.0]
    """
    sources = checked_sources(src_mds)
    factors = checked_factors(scales, len(sources))
    return describe(engine, SumOperation(attr, factors, sources, dst_md), impl)
