"""--matmul: a matmul that may be batched, or grouped by expert."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import Flag
from onedpy.cli.bench.grammar import Dims, PostOp, Skip, Unsupported
from onedpy.cli.bench.products import PRODUCT_FLAGS, Product
from onedpy.cli.bench.tensor import Tensor, mask_of, masked
from onedpy.cli.reference import matmul
from onedpy.cli.reference.formats import FORMATS
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

_ROWS, _COLUMNS = 0b01, 0b10  # masks of a grouped matmul's dst


def _group_rows(text: str) -> Dims | None:
    """The rows of each group in --grouped. Its last field, the most rows in one, is only a hint."""
    if not text:
        return None
    dim, groups, sizes, most = grammar.fields(text, 4)
    rows = tuple(grammar.count(size) for size in sizes.split("+"))
    if len(rows) != grammar.count(groups):
        raise ValueError(f"{groups} groups need {groups} sizes, not {len(rows)}")
    grammar.count(most or "0")
    if grammar.count(dim) != 0:
        raise Unsupported(f"--grouped along dim {dim}")
    return rows


class Matmul(Product):
    name = "matmul"
    flags: ClassVar = {
        **PRODUCT_FLAGS,
        "bia_mask": Flag(grammar.count, "2", only_with="bia-dt"),
        "runtime_dims_masks": Flag(grammar.per_tensor(2, grammar.count)),
        "grouped": Flag(_group_rows),
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        """The dims of src and weights, and of dst where they are given."""
        expected = "a problem such as 10x30:30x20 (MxK:KxN)"
        return grammar.shapes(text, expected, tensors=(2, 3), least_rank=2)

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (src, weights, *given) = self.case, shapes
        self.group_rows: Dims | None = case["grouped"]
        if not self.group_rows and len(src) != len(weights):
            raise od.InvalidArgument(f"src has {len(src)} dims and weights {len(weights)}")
        batch = (w if s == 1 else s for s, w in zip(src[:-2], weights, strict=False))
        dst = given[0] if given else (*batch, src[-2], weights[-1])

        runtime = self._runtime_masks(len(dst))
        tensors = self.factors_and_dst(src, weights, dst, runtime=runtime)

        if self.group_rows:
            if len(self.group_rows) != weights[0] or sum(self.group_rows) > src[0]:
                raise od.InvalidArgument(f"--grouped needs {weights[0]} sizes within {src[0]} rows")
            tensors["offsets"] = Tensor((weights[0],), FORMATS["s32"], "a")
        if format_ := case["bia-dt"]:
            mask = case["bia_mask"]
            if self.group_rows and mask != _COLUMNS:
                raise od.InvalidArgument("the bias of a grouped matmul has --bia_mask=2")
            dims = (weights[0], dst[-1]) if self.group_rows else masked(dst, mask)
            tensors["bias"] = Tensor(dims, format_, runtime=runtime[2] & mask)
        return tensors

    def _runtime_masks(self, rank: int) -> tuple[int, int, int]:
        """The runtime dims of src and weights, and those that dst inherits from them."""
        src, weights = (mask or 0 for mask in self.case["runtime_dims_masks"])
        rows, columns = 1 << rank - 2, 1 << rank - 1
        if self.group_rows:
            return src, weights, src & rows | weights >> 1 & columns
        batch = rows - 1
        if bool(src & columns) != bool(weights & rows) or src & batch != weights & batch:
            raise Skip("invalid case: src and weights disagree on which dims are runtime")
        return src, weights, src & (batch | rows) | weights & columns

    def parameter_mask(self, owner: str, policy: str) -> int:
        """The channels of a matmul's scales and zero points are its last dims."""
        rank = len(self.tensors[owner].dims)
        last = 1 << rank - 1
        channels = {"per_oc": last, "per_dim_1": last, "per_ocic": last | last >> 1}
        return channels.get(policy) or mask_of(policy, rank)

    def operand_mask(self, op: PostOp, policy: str) -> int:
        """In a grouped matmul, mask 0 means a number for each expert, which onedpy takes by row."""
        mask = super().operand_mask(op, policy)
        return _ROWS if self.group_rows and op.kind == "binary" and not mask else mask

    @property
    def terms(self) -> int:
        return self.tensors["src"].dims[-1]

    @property
    def rows_and_columns(self) -> Dims:
        return self.tensors["dst"].dims[-2:]

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        make = od.grouped_matmul_pd if self.group_rows else od.matmul_pd
        src, weights, dst = descs["src"], descs["weights"], descs["dst"]
        return make(engine, src, weights, dst, attr, bias_md=descs.get("bias"))

    def reference(self, pipeline: Pipeline) -> Interval:
        x = matmul.Matmul(pipeline, self.case["attr-fpmath"], self.case["attr-acc-mode"]).result()
        dims = self.tensors["dst"].dims
        x = x.map_ends(lambda end: np.broadcast_to(end, dims))
        if self.group_rows:  # rows past the last group are not written
            x = x.unknown_at(np.arange(dims[0])[:, None] >= sum(self.group_rows))
        return x

    def fill(self, filler: Filler) -> None:
        if self.group_rows:
            filler.put("offsets", np.cumsum(self.group_rows))
        super().fill(filler)
