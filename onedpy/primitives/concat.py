"""Concat: tensors joined along one axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import checked_desc, integer
from onedpy.primitives.composite import Concat
from onedpy.primitives.operation import Descs, Dims
from onedpy.primitives.sources import ManySources, checked_sources
from onedpy.runtime.engine import Engine


class ConcatOperation(ManySources):
    name = "concat"
    options: int

    def check(self, dims: Dims) -> None:
        axis, dst = self.options, dims["dst"]
        for name in self.sources:
            src = dims[name]
            if len(src) != len(dst) or any(n != dst[d] for d, n in enumerate(src) if d != axis):
                raise InvalidArgument(
                    f"{name} {src} must have the dims of dst {dst}, except along axis {axis}"
                )
        if dst[axis] != (total := self._total(dims)):
            raise InvalidArgument(
                f"dst {dst} must have {total} along axis {axis}, as the sources have together"
            )

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        for d, tie in enumerate(super().tied_dims()):
            yield from ([(name, d)] for name in self.sources) if d == self.options else [tie]

    def derived_dims(self, dims: Dims, default: int) -> Dims:
        axis, dst = self.options, dims["dst"]
        return {**dims, "dst": (*dst[:axis], self._total(dims), *dst[axis + 1 :])}

    def lower(self, descs: Descs) -> Concat:
        others = tuple(self.quantized(name, descs) for name in self.sources[1:])
        return Concat(**self.src_to_dst(descs), others=others, axis=self.options)

    def _total(self, dims: Dims) -> int:
        extents = [dims[name][self.options] for name in self.sources]
        return RUNTIME if RUNTIME in extents else sum(extents)


def concat_pd(
    engine: Engine,
    src_mds: Sequence[MemoryDesc],
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    axis: int,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(the sources, one after another along an axis).

    Args:
        engine: The engine to run on.
        src_mds: "src", "src_1", "src_2" and so on, each of any type and layout. They have dst's
            dims, except along the axis.
        dst_md: "dst". Along the axis it has the sum of the sources' dims, or RUNTIME if one of them
            has. A layout of "any", here or in a source, follows the first tensor that has one.
        attr: Scales and zero points of each source and of "dst", post-ops, and modes.
        axis: The dim to join along. A negative one counts from the last.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, y = od.Engine("cpu"), np.empty(3, "f4")
    >>> a, b, both = (od.MemoryDesc((n,), "f32") for n in (1, 2, 3))
    >>> join = od.concat_pd(engine, [a, b], both, axis=0).create()
    >>> args = {"src": np.float32([1]), "src_1": np.float32([2, 3]), "dst": y}
    >>> join.execute(od.Stream(engine), args)
    >>> y.tolist()
    [1.0, 2.0, 3.0]
    """
    rank = checked_desc("dst_md", dst_md).rank
    axis = integer("axis", axis, -rank, rank - 1) % rank
    return describe(engine, ConcatOperation(attr, axis, checked_sources(src_mds), dst_md), impl)
