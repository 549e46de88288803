"""Gather: rows that are picked by index, or weighted sums of such rows."""

from __future__ import annotations

from collections.abc import Iterator

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.indexing import Gather
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role, indices
from onedpy.runtime.engine import Engine


class GatherOperation(Operation):
    name = "gather"
    table = (
        Argument("src"),
        indices("indices"),
        Argument("factors", is_quantisable=False, is_optional=True),
        Argument("dst", Role.OUTPUT),
    )

    def check(self, dims: Dims) -> None:
        src, picks, dst = dims["src"], dims["indices"], dims["dst"]
        ranks_fit = len(src) == len(dst) == 2 and len(picks) in (1, 2)
        if not ranks_fit or dst != (picks[0], src[1]):
            raise InvalidArgument(
                f"src {src}, indices {picks} and dst {dst} must be (rows, C), (n,) or (n, k), and "
                f"(n, C)"
            )
        if dims.get("factors", picks) != picks:
            raise InvalidArgument(f"factors {dims['factors']} must have the indices' dims {picks}")

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        lists = [name for name in ("indices", "factors") if name in self.tensors]
        yield [("src", 0)]
        yield [("src", 1), ("dst", 1)]
        yield [("dst", 0), *((name, 0) for name in lists)]
        yield [(name, 1) for name in lists if self.tensors[name].rank == 2]

    def lower(self, descs: Descs) -> Gather:
        picks, factors = (self.operand(name, descs) for name in ("indices", "factors"))
        assert picks
        return Gather(
            **self.src_to_dst(descs),
            indices=picks.as_matrix(),
            factors=factors and factors.as_matrix(),
        )


def gather_pd(
    engine: Engine,
    src_md: MemoryDesc,
    indices_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    factors_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst[i] = post_ops(Σⱼ factors[i, j] × src[indices[i, j]]), as an embedding computes.

    Args:
        engine: The engine to run on.
        src_md: "src", [rows, C], in any type and layout. Its size does not affect the time.
        indices_md: "indices", of s32 or s64: [n] to pick rows, or [n, k] to add k of them, in
            order. An index that is not from 0 to rows − 1 adds nothing.
        dst_md: "dst", [n, C].
        attr: Scales and zero points of "src" and "dst", post-ops, and modes.
        factors_md: "factors", with the dims of the indices. Without it they are all 1.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, table = od.Engine("cpu"), od.MemoryDesc((3, 1), "f32")
    >>> gather = od.gather_pd(engine, table, od.MemoryDesc((3,), "s64"), table).create()
    >>> x, y = np.float32([[10], [20], [30]]), od.Memory(table, engine)
    >>> gather.execute(od.Stream(engine), {"src": x, "indices": np.int64([2, 0, -1]), "dst": y})
    >>> y.numpy().tolist()
    [[30.0], [10.0], [0.0]]
    """
    descs = {"src": src_md, "indices": indices_md, "factors": factors_md, "dst": dst_md}
    return describe(engine, GatherOperation(attr, **descs), impl)
