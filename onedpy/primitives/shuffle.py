"""Shuffle: the channels of several groups, dealt out in turn."""

from __future__ import annotations

from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import MAX_DIM, checked_desc, equal_dims, integer
from onedpy.primitives.composite import Shuffle
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.views import with_flat_images
from onedpy.runtime.engine import Engine


class ShuffleOptions(NamedTuple):
    groups: int
    axis: int

    @classmethod
    def of(cls, groups: object, axis: object, rank: int) -> ShuffleOptions:
        dim = integer("axis", axis, -rank, rank - 1) % rank
        return cls(integer("groups", groups, 1, MAX_DIM), dim)


class ShuffleOperation(Operation):
    name = "shuffle"
    table = (Argument("src", layout_like="dst"), Argument("dst", Role.OUTPUT, layout_like="src"))
    options: ShuffleOptions

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "src", "dst")
        (groups, axis), src = self.options, dims["src"]
        if src[axis] == RUNTIME or src[axis] % groups:
            raise InvalidArgument(
                f"groups is {groups}: it must divide a fixed axis {axis} in src {src}"
            )

    def lower(self, descs: Descs) -> Shuffle:
        groups, axis = self.options
        problem = Shuffle(**self.src_to_dst(descs), axis=axis, groups=groups)
        return with_flat_images(problem) if axis < 2 else problem


def shuffle_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    groups: int,
    axis: int = 1,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(src, with the first channel of each group, then the second, ...).

    Of C channels, dst's channel j × groups + i is src's i × C / groups + j.

    Args:
        engine: The engine to run on.
        src_md: "src". A layout of "any", here or in dst, follows the other tensor's.
        dst_md: "dst", with src's dims.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes.
        groups: The number of groups, which divides C, so C is not RUNTIME. oneDNN's `group_size`
            is C / groups.
        axis: The dim of the channels. A negative one counts from the last.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, `groups` or the attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, desc, y = od.Engine("cpu"), od.MemoryDesc((1, 6), "s8"), np.empty((1, 6), "i1")
    >>> shuffle = od.shuffle_pd(engine, desc, desc, groups=2).create()
    >>> shuffle.execute(od.Stream(engine), {"src": np.int8([[1, 2, 3, 11, 12, 13]]), "dst": y})
    >>> y.tolist()
    [[1, 11, 2, 12, 3, 13]]
    """
    options = ShuffleOptions.of(groups, axis, checked_desc("src_md", src_md).rank)
    return describe(engine, ShuffleOperation(attr, options, src=src_md, dst=dst_md), impl)
