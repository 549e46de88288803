"""Softmax and log-softmax along one axis."""

from __future__ import annotations

from typing import NamedTuple

from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import checked_desc, equal_dims, flag, integer
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.rows import Softmax
from onedpy.runtime.engine import Engine


class SoftmaxOptions(NamedTuple):
    axis: int
    log: bool


class SoftmaxOperation(Operation):
    name = "softmax"
    table = (
        Argument("src", layout_like="dst"),
        Argument("dst", Role.OUTPUT, may_alias=("src",), layout_like="src"),
    )
    options: SoftmaxOptions

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "src", "dst")

    def lower(self, descs: Descs) -> Softmax:
        return Softmax(
            **self.src_to_dst(descs),
            axes=(self.options.axis,),
            batch_invariant=self.attr.batch_invariant,
            log=self.options.log,
        )


def softmax_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    axis: int = -1,
    log: bool = False,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(exp(src) / Σ exp(src)), with the sum along one axis.

    An element of −∞ gives 0. A row that is all −∞, or that holds +∞ or NaN, gives NaN.

    Args:
        engine: The engine to run on.
        src_md: "src". A layout of "any", here or in dst, follows the other tensor's.
        dst_md: "dst", with src's dims. It may be src itself, in the same layout and type.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes.
        axis: The dim to normalise. A negative one counts from the end.
        log: Give the logarithms of the probabilities.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The axis, the dims or the attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, desc, x = od.Engine("cpu"), od.MemoryDesc((3,), "f32"), np.float32([5, -np.inf, 5])
    >>> od.softmax_pd(engine, desc, desc).create().execute(od.Stream(engine), {"src": x, "dst": x})
    >>> x.tolist()
    [0.5, 0.0, 0.5]
    """
    rank = checked_desc("src_md", src_md).rank
    options = SoftmaxOptions(integer("axis", axis, -rank, rank - 1) % rank, flag("log", log))
    return describe(engine, SoftmaxOperation(attr, options, src=src_md, dst=dst_md), impl)
