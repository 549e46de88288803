"""Grouped matmul: a mixture's experts, each of which multiplies its own run of rows."""

from __future__ import annotations

from collections.abc import Iterator

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives.attr import Attr
from onedpy.primitives.indexing import Gather, RoutedMatmul
from onedpy.primitives.matmul import MatmulOperation, Shape
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.operation import Argument, Descs, Dims, indices
from onedpy.primitives.problem import Problem
from onedpy.runtime.engine import Engine

ROUTING = ("src_rows", "dst_rows", "factors")
PRODUCT_TYPES = (DataType.f16, DataType.bf16, DataType.f64)
"""The rows that are to be combined have dst's type if it is one of these, and otherwise f32."""


class GroupedMatmulOperation(MatmulOperation):
    """It is lowered to a batch, so its 2-D arguments gain a dim of 1."""

    name = "grouped_matmul"
    table = (
        *MatmulOperation.table,
        indices("src_rows", is_optional=True),
        indices("dst_rows", is_optional=True),
        Argument("factors", is_quantisable=False, is_optional=True),
    )

    def check(self, dims: Dims) -> None:
        src, dst = dims["src"], dims["dst"]
        if "src_rows" in dims:
            if len(dims["src_rows"]) != 1:
                raise InvalidArgument(f"src_rows {dims['src_rows']} must have one dim")
            if any(p.group_sizes(2)[0] > 1 for t, p in self.parameters.values() if t == "src"):
                raise InvalidArgument("with src_rows, src's groups must not span rows")
            src = (*dims["src_rows"], *src[1:])
        if "dst_rows" in dims:
            if len(dims["dst_rows"]) != 2 or dims["dst_rows"][:1] != dst[:1]:
                raise InvalidArgument(f"dst_rows {dims['dst_rows']} must be ({dst[0]}, k)")
            dst = (*src[:1], *dst[1:])
        if "factors" in dims and dims["factors"] != dims.get("dst_rows"):
            raise InvalidArgument(f"factors {dims['factors']} needs dst_rows of the same dims")
        super().check({**dims, "src": src, "dst": dst})

    def batch_error(self, src: Shape, weights: Shape, dst: Shape) -> str | None:
        is_right = not (src or dst) and len(weights) == 1
        return None if is_right else " must be (rows, K), (G, K, N) and (rows, N)"

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        given = self.tensors
        combining = [name for name in ("dst_rows", "factors") if name in given]
        rows = "src_rows" if "src_rows" in given else "src"
        yield [(rows, 0)] if combining else [(rows, 0), ("dst", 0)]
        yield [("src", 0)]
        yield [("dst", 0), *((name, 0) for name in combining)]
        yield [(name, 1) for name in combining]
        yield [("src", 1), ("weights", 1)]
        yield [("weights", 2), ("dst", 1)]
        yield [("weights", 0)]

    def span(self, name: str, dims: Dims) -> Shape:
        return dims["weights"][::2] if name == "bias" else dims["dst"]

    def auxiliary_descs(self, dims: Dims) -> dict[str, MemoryDesc]:
        return super().auxiliary_descs(dims) | {"offsets": MemoryDesc(dims["weights"][:1], "s32")}

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found = super().operand(name, descs)
        if found is None or found.desc.rank != 2 or name in ROUTING:
            return found
        lifted = found.desc.take([0, None, 1] if name == "bias" else [None, 0, 1])
        return Operand(name, lifted, found.groups and (1, *found.groups))

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        if self.arguments[name].rank != 2 or name in ROUTING:
            return desc
        return desc.take([0, 2] if name == "bias" else [1, 2])

    def lower(self, descs: Descs) -> Problem:
        src_rows, dst_rows, factors = (self.operand(name, descs) for name in ROUTING)
        if not (src_rows or dst_rows):
            return super().lower(descs)
        rows, names = descs["src_rows" if src_rows else "src"].dims[0], []
        if src_rows:
            by_row = (name for name, (t, p) in self.parameters.items() if t == "src" and p.mask & 1)
            names = ["src", *by_row]
        routed = {n: MemoryDesc((rows, descs[n].dims[1]), descs[n].dtype) for n in names}

        dst, post_ops, combine = self.quantized("dst", descs), self.post_op_stages(descs), None
        if dst_rows:
            dtype = dst.dtype if dst.dtype in PRODUCT_TYPES else DataType.f32
            combine = Gather(
                src=Quantized(Operand("product", MemoryDesc((1, rows, dst.desc.dims[-1]), dtype))),
                dst=dst,
                stages=post_ops,
                dynamic=self.attr.is_dynamic,
                indices=dst_rows,
                factors=factors,
            )
        last = (combine.src, ()) if combine else (dst, post_ops)
        return RoutedMatmul(
            src=self.quantized("src", descs),
            dst=dst,
            dynamic=self.attr.is_dynamic,
            matmul=self.product({**descs, **routed}, *last),
            src_rows=src_rows and src_rows.as_matrix(),
            gathered=tuple(filter(None, (self.operand(name, descs) for name in names))),
            combine=combine,
        )


def grouped_matmul_pd(
    engine: Engine,
    src_md: MemoryDesc,
    w_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    bias_md: MemoryDesc | None = None,
    src_rows_md: MemoryDesc | None = None,
    dst_rows_md: MemoryDesc | None = None,
    factors_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe a mixture of G experts, each of which multiplies its own run of rows.

    Args:
        engine, attr, impl: As for `matmul_pd`. Axis 0 of the weights' scales is the expert.
        src_md: "src", [rows, K], with the rows sorted by expert.
        w_md: "weights", [G, K, N].
        dst_md: "dst", [rows, N].
        bias_md: "bias", [G, N], where either dim may be 1.
        src_rows_md: "src_rows", [rows] of s32 or s64. With it, src is [tokens, K], and each row is
            the token that it names, with that token's scales. Any other index reads stored zeros.
        dst_rows_md: "dst_rows", [tokens, k] of s32 or s64. With it, dst is [tokens, N], and each
            token gets the sum of the rows that it names, which experts must own. An index outside
            the rows adds nothing. Post-ops apply to the sum. A row is rounded to dst's type before
            it is added, if that is f16 or bf16.
        factors_md: "factors", [tokens, k], by which those rows are multiplied.

    An execution also takes "offsets": G values of s32 on the device, each the row at which an
    expert's run ends. They are clamped to be non-decreasing and at most `rows`. dst's rows past the
    last end stay as they were. `route_pd` computes the offsets and both lists of rows. It raises as
    `matmul_pd` does.

    >>> import numpy as np, onedpy as od
    >>> engine, rows = od.Engine("cpu"), od.MemoryDesc((3, 1), "f32")
    >>> pd = od.grouped_matmul_pd(engine, rows, od.MemoryDesc((2, 1, 1), "f32"), rows)
    >>> x, w, y = np.ones((3, 1), "f4"), np.float32([[[10]], [[20]]]), od.Memory(rows, engine)
    >>> args = {"src": x, "weights": w, "dst": y, "offsets": np.int32([1, 3])}
    >>> pd.create().execute(od.Stream(engine), args)
    >>> y.numpy().tolist()
    [[10.0], [20.0], [20.0]]
    """
    tensors = {"src": src_md, "weights": w_md, "dst": dst_md, "bias": bias_md}
    routing = dict(zip(ROUTING, (src_rows_md, dst_rows_md, factors_md), strict=True))
    return describe(engine, GroupedMatmulOperation(attr, **tensors, **routing), impl)
