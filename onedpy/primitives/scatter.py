"""Scatter: rows that are written at indices on the device, as when a cache is appended to."""

from __future__ import annotations

from collections.abc import Iterator

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr, Scales
from onedpy.primitives.indexing import Scatter
from onedpy.primitives.operand import Operand
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role, indices
from onedpy.primitives.post_ops import Sum
from onedpy.runtime.engine import Engine


class ScatterOperation(Operation):
    name = "scatter"
    table = (Argument("src"), Argument("dst", Role.OUTPUT), indices("indices", Role.BROADCAST))

    def check(self, dims: Dims) -> None:
        src, dst = dims["src"], dims["dst"]
        if min(len(src), len(dst)) < 2 or (src[:-2], src[-1]) != (dst[:-2], dst[-1]):
            raise InvalidArgument(f"src {src} and dst {dst} must be (…, n, C) and (…, rows, C)")
        if any(isinstance(op, Sum) for op in self.attr.post_ops):
            raise InvalidArgument("a scatter replaces rows, so it takes no Sum post-op")
        if self.attr.is_dynamic and not _are_per_row(self.attr.scales["dst"], self.tensors["dst"]):
            raise InvalidArgument(
                f"dst's dynamic scales {self.attr.scales['dst']} must be a row's own, since a "
                f"scatter leaves the other rows as they are"
            )

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        *outer, rows, columns = super().tied_dims()
        return iter([*outer, *([place] for place in rows), columns])

    def span(self, name: str, dims: Dims) -> tuple[int, ...]:
        return dims["src"][:-1] if name == "indices" else dims["src"]

    def may_alias(self, output: str, other: str) -> bool:
        return False

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found = super().operand(name, descs)
        if found and name == "indices":
            return Operand(name, found.desc.take([*range(found.desc.rank), None]))
        return found

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        return desc.take(range(desc.rank - 1)) if name == "indices" else desc

    def lower(self, descs: Descs) -> Scatter:
        places = self.operand("indices", descs)
        assert places
        return Scatter(**self.src_to_dst(descs), indices=places, in_order=self.attr.deterministic)


def _are_per_row(scales: Scales, dst: MemoryDesc) -> bool:
    groups = scales.group_sizes(dst.rank)
    return all(n == 1 or (d in scales.axes and groups[d] == 1) for d, n in enumerate(dst.dims[:-1]))


def scatter_pd(
    engine: Engine,
    src_md: MemoryDesc,
    indices_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst[..., indices[..., i], :] = post_ops(src[..., i, :]). Other rows are left alone.

    Args:
        engine: The engine to run on.
        src_md: "src", [..., n, C], such as new keys [B, Hkv, S, D].
        indices_md: "indices", of s32 or s64, which broadcasts against src's rows, as [S] and
            [B, 1, S] do. A row whose index is not from 0 to rows − 1 is dropped. Of rows with the
            same index, each element may come from any, or with `deterministic` from the last.
        dst_md: "dst", [..., rows, C], such as the cache. Its size does not affect the time, and
            its padding is not written.
        attr: Scales and zero points of "src" and "dst", post-ops other than Sum, and modes. The
            post-ops' operands broadcast against src. Dynamic scales must be each row's own, and
            are scattered with the rows: so repeated indices then need `deterministic`.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, new, cache = od.Engine("cpu"), *(od.MemoryDesc((n, 1), "f32") for n in (2, 3))
    >>> append = od.scatter_pd(engine, new, od.MemoryDesc((2,), "s32"), cache).create()
    >>> x, y = np.float32([[10], [20]]), np.ones((3, 1), "f4")
    >>> append.execute(od.Stream(engine), {"src": x, "indices": np.int32([2, 3]), "dst": y})
    >>> y.tolist()
    [[1.0], [1.0], [10.0]]
    """
    operation = ScatterOperation(attr, src=src_md, indices=indices_md, dst=dst_md)
    return describe(engine, operation, impl)
