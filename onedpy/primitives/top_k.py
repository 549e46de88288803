"""Top-k: the largest elements of each row and their columns, as a router or a sampler needs."""

from __future__ import annotations

from collections.abc import Iterator

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import one_of
from onedpy.primitives.indexing import TopK
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role, indices
from onedpy.runtime.engine import Engine

MAX_LENGTH = 2**31 - 1


class TopKOperation(Operation):
    name = "top_k"
    table = (Argument("src"), Argument("dst", Role.OUTPUT), indices("indices", Role.OUTPUT))
    options: str | None

    def check(self, dims: Dims) -> None:
        src, dst, picks = dims["src"], dims["dst"], dims["indices"]
        if len(src) != len(dst) or not src or src[:-1] != dst[:-1] or picks != dst:
            raise InvalidArgument(
                f"src {src}, dst {dst} and indices {picks} must be (…, n), (…, k) and (…, k)"
            )
        if src[-1] != RUNTIME and not dst[-1] <= src[-1] <= MAX_LENGTH:
            raise InvalidArgument(
                f"src's rows have {src[-1]} elements, and need at least k = {dst[-1]}, below 2**31"
            )
        if self.tensors["indices"].is_padded:
            raise InvalidArgument(f"indices is {self.tensors['indices']}: it must not be padded")

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        *outer, _ = super().tied_dims()
        yield from outer
        yield [("src", -1)]
        yield [("dst", -1), ("indices", -1)]

    def lower(self, descs: Descs) -> TopK:
        picks = self.operand("indices", descs)
        assert picks
        return TopK(**self.src_to_dst(descs), indices=picks, softmax=self.options)


def top_k_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    indices_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    softmax: str | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe the k largest elements of each row, largest first. With k = 1 it is an argmax.

    Of equal elements the first goes first, and NaN counts as the largest.

    Args:
        engine: The engine to run on.
        src_md: "src", [..., n].
        dst_md: "dst", [..., k], which gets the values.
        indices_md: "indices", [..., k] of s32 or s64, which gets their columns.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes.
        softmax: With "all", dst gets the values' probabilities under a softmax of the whole row.
            With "top", the softmax is of the k values alone. Post-ops follow it.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine = od.Engine("cpu")
    >>> x, y, i = (od.MemoryDesc((n,), t) for n, t in [(4, "f32"), (2, "f32"), (2, "s64")])
    >>> args = {"dst": od.Memory(y, engine), "indices": od.Memory(i, engine)}
    >>> top = od.top_k_pd(engine, x, y, i, softmax="top").create()
    >>> top.execute(od.Stream(engine), args | {"src": np.float32([1, 7, 3, 7])})
    >>> args["dst"].numpy().tolist(), args["indices"].numpy().tolist()
    ([0.5, 0.5], [1, 3])
    """
    mode = None if softmax is None else one_of("softmax", softmax, ("all", "top"))
    operation = TopKOperation(attr, mode, src=src_md, dst=dst_md, indices=indices_md)
    return describe(engine, operation, impl)
