"""Route: sorts the tokens' choices of experts into the rows that a grouped matmul takes."""

from __future__ import annotations

from typing import NamedTuple

from onedpy.concurrency import cached_property
from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.checks import checked_desc, integer
from onedpy.primitives.indexing import Route
from onedpy.primitives.operation import Descs, Dims, Operation, Role, indices
from onedpy.runtime.engine import Engine

MAX_ROWS = 2**31 - 1
MAX_EXPERTS = 2**20


class Experts(NamedTuple):
    total: int
    first: int


class RouteOperation(Operation):
    name = "route"
    table = (indices("src"), indices("dst", Role.OUTPUT))
    options: Experts

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return "dst", "src_rows", "offsets"

    def check(self, dims: Dims) -> None:
        if len(dims["src"]) != 2 or _rows(dims) > MAX_ROWS:
            raise InvalidArgument(f"src {dims['src']} must be (tokens, k), of under 2**31 in all")

    def auxiliary_descs(self, dims: Dims) -> dict[str, MemoryDesc]:
        sizes = {"src_rows": _rows(dims), "offsets": self.options.total}
        return {name: MemoryDesc((size,), "s32") for name, size in sizes.items()}

    def lower(self, descs: Descs) -> Route:
        src_rows, ends = (self.operand(name, descs) for name in ("src_rows", "offsets"))
        assert src_rows and ends
        src, dst = (self.quantized(name, descs) for name in ("src", "dst"))
        return Route(src=src, dst=dst, src_rows=src_rows, ends=ends, first=self.options.first)


def _rows(dims: Dims) -> int:
    tokens, k = dims["src"]
    return RUNTIME if RUNTIME in (tokens, k) else tokens * k


def route_pd(
    engine: Engine, src_md: MemoryDesc, *, experts: int, first: int = 0, impl: str | None = None
) -> PrimitiveDesc:
    """Describe the sort that gives each of the tokens' choices a row of a grouped matmul.

    Args:
        engine: The engine to run on.
        src_md: "src", [tokens, k] of s32 or s64: the experts that each token has chosen.
        experts: How many experts the grouped matmul has.
        first: The number in src of the first of those. A choice of any other expert, such as
            another rank's, gets no row.
        impl: Try only the implementations whose name contains this text.

    It writes three tensors of s32, for `grouped_matmul_pd`:
        "offsets", [experts]: The row at which each expert's run ends.
        "src_rows", [tokens × k]: The token of each row, or −1 from the last end on.
        "dst", [tokens, k]: The row of each choice, or −1. It is the matmul's "dst_rows".

    The order within an expert's run depends on the engine, and is the same in every execution.

    Raises:
        InvalidArgument: src is not as described, or a number is out of range.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine = od.Engine("cpu")
    >>> pd = od.route_pd(engine, od.MemoryDesc((2, 2), "s64"), experts=3)
    >>> args = {name: od.Memory(pd.desc(name), engine) for name in pd.args}
    >>> pd.create().execute(od.Stream(engine), args | {"src": np.int64([[2, 0], [9, 2]])})
    >>> [args[name].numpy().tolist() for name in ("offsets", "src_rows", "dst")]
    [[1, 1, 3], [0, 0, 1, -1], [[1, 0], [-1, 2]]]
    """
    count = integer("experts", experts, 1, MAX_EXPERTS)
    options = Experts(count, integer("first", first, 0, MAX_ROWS - count))
    dst_md = MemoryDesc(checked_desc("src_md", src_md).dims, "s32")
    return describe(engine, RouteOperation(None, options, src=src_md, dst=dst_md), impl)
