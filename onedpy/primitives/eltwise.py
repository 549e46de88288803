"""Eltwise: a function of each element."""

from __future__ import annotations

from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import equal_dims
from onedpy.primitives.epilogue import eltwise_stage
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.post_ops import Eltwise
from onedpy.primitives.problem import Elementwise
from onedpy.runtime.engine import Engine


class EltwiseOperation(Operation):
    name = "eltwise"
    table = (
        Argument("src", layout_like="dst"),
        Argument("dst", Role.OUTPUT, may_alias=("src",), layout_like="src"),
    )
    options: Eltwise

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "src", "dst")

    def lower(self, descs: Descs) -> Elementwise:
        return Elementwise(**self.src_to_dst(descs, eltwise_stage(self.options)))


def eltwise_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    alg: str,
    alpha: float | None = None,
    beta: float | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(alg(src)), a function of each element.

    Args:
        engine: The engine to run on.
        src_md: "src". A layout of "any", here or in dst, follows the other tensor's.
        dst_md: "dst", with src's dims. It may be src itself, in the same layout and type.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes.
        alg, alpha, beta: The function and its parameters, as `Eltwise` lists them.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: `alg` is unknown, or the dims or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, desc, x = od.Engine("cpu"), od.MemoryDesc((2,), "f32"), np.float32([-4, 4])
    >>> leaky_relu = od.eltwise_pd(engine, desc, desc, alg="relu", alpha=0.25).create()
    >>> leaky_relu.execute(od.Stream(engine), {"src": x, "dst": x})
    >>> x.tolist()
    [-1.0, 4.0]
    """
    operation = EltwiseOperation(attr, Eltwise(alg, alpha, beta), src=src_md, dst=dst_md)
    return describe(engine, operation, impl)
