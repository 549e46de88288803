"""PReLU: a leaky ReLU whose slopes are a tensor."""

from __future__ import annotations

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import broadcasts, equal_dims
from onedpy.primitives.epilogue import BinaryStage
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.problem import Elementwise
from onedpy.primitives.views import with_flat_images
from onedpy.runtime.engine import Engine


class PReluOperation(Operation):
    name = "prelu"
    table = (
        Argument("src", layout_like="dst"),
        Argument("weights", parameter="w_md"),
        Argument("dst", Role.OUTPUT, may_alias=("src",), layout_like="src"),
    )

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "src", "dst")
        src, weights = dims["src"], dims["weights"]
        if len(weights) != len(src) or not broadcasts(weights, src):
            raise InvalidArgument(f"weights has dims {weights}: each must be 1 or as in src {src}")

    def lower(self, descs: Descs) -> Elementwise:
        slopes = self.quantized("weights", descs)
        stage = BinaryStage("prelu", slopes.data, slopes.scales, slopes.zero_points)
        return with_flat_images(Elementwise(**self.src_to_dst(descs, stage)))


def prelu_pd(
    engine: Engine,
    src_md: MemoryDesc,
    w_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(x if x > 0, else w × x), for each element x of src and its slope w.

    Args:
        engine: The engine to run on.
        src_md: "src". A layout of "any", here or in dst, follows the other tensor's.
        w_md: "weights", of src's rank. Each dim is src's or 1, as in [1, C, 1, 1].
        dst_md: "dst", with src's dims. It may be src itself, in the same layout and type.
        attr: Scales and zero points of "src", "weights" and "dst", post-ops, and modes.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, x = od.Engine("cpu"), np.float32([[-4, -4], [4, 4]])
    >>> desc, row = od.MemoryDesc((2, 2), "f32"), od.MemoryDesc((1, 2), "f32")
    >>> prelu = od.prelu_pd(engine, desc, row, desc).create()
    >>> prelu.execute(od.Stream(engine), {"src": x, "weights": np.float32([[0.5, 2]]), "dst": x})
    >>> x.tolist()
    [[-2.0, -8.0], [4.0, 4.0]]
    """
    return describe(engine, PReluOperation(attr, src=src_md, weights=w_md, dst=dst_md), impl)
