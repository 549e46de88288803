"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterator

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import broadcasts, equal_dims, flag
from onedpy.primitives.heads import Rotary
from onedpy.primitives.operand import Operand
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role, floats, indices
from onedpy.runtime.engine import Engine

TABLES = ("cos", "sin")


class RotaryOperation(Operation):
    name = "rotary"
    table = (
        Argument("src", layout_like="dst"),
        Argument("dst", Role.OUTPUT, may_alias=("src",), layout_like="src"),
        *(floats(name, parameter="table_md") for name in TABLES),
        indices("positions", Role.BROADCAST, is_optional=True),
    )
    options: bool

    @property
    def has_positions(self) -> bool:
        return "positions" in dict(self.given)

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "src", "dst")
        equal_dims(dims, *TABLES)
        src, table = dims["src"], dims["cos"]
        if self.has_positions and (len(table) != 2 or len(src) < 2):
            raise InvalidArgument(
                f"with positions, src {src} and the tables {table} must be (…, S, D) and (P, pairs)"
            )
        if not self.has_positions and not broadcasts(table[:-1], src[:-1]):
            raise InvalidArgument(f"the rows of the tables {table} must broadcast to src's {src}")
        if RUNTIME in (table[-1], src[-1]) or not 0 < 2 * table[-1] <= src[-1]:
            raise InvalidArgument(
                f"the tables {table} need a column for each pair that turns: from 1 to half of "
                f"src's last dim {src[-1:]}. Neither may be RUNTIME"
            )

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        reach = 0 if self.has_positions else self.tensors["cos"].rank
        for d in range(-self.tensors["src"].rank, -1):
            yield [(name, d) for name in ("src", "dst", *TABLES * (-d <= reach))]
        yield [(name, 0) for name in TABLES * self.has_positions]

    def span(self, name: str, dims: Dims) -> tuple[int, ...]:
        return dims["dst"][:-1] if name == "positions" else dims["dst"]

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found, rank = super().operand(name, descs), descs["src"].rank
        if found and name == "positions":
            return Operand(name, found.desc.take([*range(rank - 1), None]))
        return found and Operand(name, found.desc.with_rank(rank), found.groups)

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        declared = self.arguments[name]
        return desc if desc.rank == declared.rank else MemoryDesc(declared.dims, declared.dtype)

    def lower(self, descs: Descs) -> Rotary:
        cos, sin = (self.operand(name, descs) for name in TABLES)
        assert cos and sin
        positions = self.operand("positions", descs)
        return Rotary(
            **self.src_to_dst(descs),
            cos=cos,
            sin=sin,
            positions=positions,
            interleaved=self.options,
        )


def rotary_pd(
    engine: Engine,
    src_md: MemoryDesc,
    table_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    positions_md: MemoryDesc | None = None,
    interleaved: bool = False,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe rotary embedding, which turns pairs (a, b) of each row into (ac − bs, bc + as).

    Args:
        engine: The engine to run on.
        src_md: "src", [..., D], such as the queries and keys [B, H, S, D].
        table_md: "cos" and "sin", [..., pairs] with at most D / 2 pairs. Elements after the last
            pair are left as they are. The tables' rows broadcast against src's, as [S, pairs] does.
        dst_md: "dst", with src's dims. It may be src itself, in the same layout and type.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes.
        positions_md: "positions", of s32 or s64, which broadcasts against src's rows, as [S] and
            [B, 1, S] do. It picks rows of tables that are then [P, pairs]. A position that is not
            from 0 to P − 1 turns its pairs into zeros.
        interleaved: Pair neighbours, as GPT-J does. By default element i goes with i + pairs, as in
            transformers' Llama.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, row, table = od.Engine("cpu"), *(od.MemoryDesc((n,), "f32") for n in (3, 1))
    >>> x, quarter_turn = np.float32([1, 2, 3]), {"cos": np.float32([0]), "sin": np.float32([1])}
    >>> rotary = od.rotary_pd(engine, row, table, row).create()
    >>> rotary.execute(od.Stream(engine), {"src": x, "dst": x, **quarter_turn})
    >>> x.tolist()
    [-2.0, 1.0, 3.0]
    """
    descs = {"src": src_md, "dst": dst_md, "positions": positions_md}
    descs |= dict.fromkeys(TABLES, table_md)
    return describe(engine, RotaryOperation(attr, flag("interleaved", interleaved), **descs), impl)
