"""`gather` and `scatter` in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import present, sizes_of
from onedpy.functional.requests import (
    Groups,
    Shape,
    Tensors,
    at_rank,
    attr_of,
    declared,
    dst_of,
    float_type,
    own_type,
    require_no_batch,
    with_rank,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives.checks import flag
from onedpy.primitives.gather import GatherOperation
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.scatter import ScatterOperation


def gather(
    table: Any,
    indices: Any,
    *,
    factors: Any = None,
    scales: Any = None,
    zero_points: Any = None,
    groups: Sequence[int] | None = None,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Pick rows as table[indices] does, which is an embedding's lookup.

    An index that is not from 0 to rows − 1 gives zeros: a negative one does not count from the end.

    Args:
        table: [rows, C], an array or a Memory as for `matmul`. Its size does not affect the time.
        indices: int32 or int64, of any shape. The result has that shape, and then C.
        factors: Weights with the indices' shape. The rows are multiplied by them, and are added
            along the indices' last dim, which the result then lacks.
        scales, zero_points, groups: Those of a quantised table, as for `dequantize`.
        dtype: The result's type. By default it is the table's, or f32 if that is quantised.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> table = np.int8([[1, 2], [3, 4]])
    >>> od.gather(table, [1, 0, -1]).tolist()
    [[3, 4], [1, 2], [0, 0]]
    >>> od.gather(table, [[0, 1]], factors=[[1, 10]], scales=0.5).tolist()
    [[15.5, 21.0]]
    """
    given = present(dst=out) | {"src": table, "indices": indices}
    given |= present(factors=factors, src_scales=scales, src_zero_points=zero_points)
    return call(GatherRequest(dtype, sizes_of(groups)), given)[0]


def scatter(
    table: Any,
    indices: Any,
    rows: Any,
    *,
    scales: Any = None,
    zero_points: Any = None,
    groups: Sequence[int] | None = None,
    dynamic: bool = False,
) -> Any:
    """Write table[..., indices[..., i], :] = rows[..., i, :] in place, and return the table.

    The indices stay on the device, so a CUDA graph can append to a cache of keys or values.

    Args:
        table: [..., length, C], such as a cache [B, Hkv, Sk, D]. It is an array or a Memory, as for
            `matmul`, but no JAX array. Its size does not affect the time.
        indices: int32 or int64, [..., n], which broadcasts against the rows as [n] and [B, 1, n]
            do. A row whose index is not from 0 to length − 1 is dropped. Of rows with the same
            index, each element may come from any.
        rows: [..., n, C]. They are converted to the table's type.
        scales, zero_points, groups: Those of a quantised table, as for `dequantize`.
        dynamic: Compute each new row's scales and zero points as `quantize` does, and write them to
            those arrays, which are then [..., length, 1], or [..., length, C / group].

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.scatter(np.zeros((3, 1), "f4"), [2, 0], [[10], [20]]).tolist()
    [[20.0], [0.0], [10.0]]
    >>> cache, scales = np.zeros((2, 2), "i1"), np.ones((2, 1), "f4")
    >>> od.scatter(cache, 1, [[254, -100]], scales=scales, dynamic=True).tolist(), scales.tolist()
    ([[0, 0], [127, -50]], [[1.0], [2.0]])
    """
    given = {"dst": table} | present(dst_scales=scales, dst_zero_points=zero_points)
    request = ScatterRequest(sizes_of(groups), flag("dynamic", dynamic))
    return call(request, given | {"src": rows, "indices": indices})[0]


@declared
class GatherRequest(NamedTuple):
    dtype: Any
    groups: Shape | None

    def results(self, given: Tensors) -> Tensors:
        table, picks = given["src"], given["indices"].shape
        if len(table.shape) != 2:
            raise InvalidArgument(f"the table has dims {table.shape}, expected (rows, C)")
        dtype = own_type(table)
        if "factors" in given:
            if given["factors"].shape != picks:
                raise InvalidArgument(
                    f"factors has dims {given['factors'].shape}, expected the indices' {picks}"
                )
            picks, dtype = picks[:-1], float_type(table.dtype)
        if "src_scales" in given or "src_zero_points" in given:
            dtype = DataType.f32
        return dst_of(given, (*picks, table.shape[1]), self.dtype, dtype)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        def lifted(name: str, desc: MemoryDesc) -> MemoryDesc:
            if name.startswith("src"):
                return with_rank(name, desc, 2)
            if name == "dst" or "factors" in descs:
                return desc.reshape([math.prod(desc.dims[:-1]), desc.dims[-1]])
            return desc.reshape([math.prod(desc.dims)])

        descs = {name: lifted(name, desc) for name, desc in descs.items()}
        return GatherOperation(attr_of(descs, _groups("src", self.groups)), **descs), descs


@declared
class ScatterRequest(NamedTuple):
    groups: Shape | None
    dynamic: bool
    dtype: None = None

    @property
    def in_place(self) -> bool:
        return True

    def results(self, given: Tensors) -> Tensors:
        return {}

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        table, rows, picks = (descs[name] for name in ("dst", "src", "indices"))
        if not table.rank == rows.rank > 1 or picks.dims[-1] != rows.dims[-2]:
            raise InvalidArgument(
                f"the table {table.dims}, indices {picks.dims} and rows {rows.dims} must be "
                f"(…, length, C), (…, n) and (…, n, C)"
            )
        require_no_batch("indices", picks.dims, table.rank - 1)
        if self.dynamic and "dst_scales" not in descs:
            raise InvalidArgument("dynamic=True needs `scales`, the array that it writes them to")
        descs = {
            **at_rank(descs, table.rank),
            "indices": with_rank("indices", picks, table.rank - 1),
        }
        attr = attr_of(descs, _groups("dst", self.groups), dynamic=self.dynamic)
        return ScatterOperation(attr, **descs), descs


def _groups(tensor: str, sizes: Shape | None) -> Groups:
    return () if sizes is None else ((tensor, sizes),)
