"""Matmul."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, TypeAlias

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import MAX_DIM, broadcast_exactly, check_factors
from onedpy.primitives.epilogue import Stage, affine, hoist_scales
from onedpy.primitives.operand import Quantized
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.problem import Matmul, Problem
from onedpy.runtime.engine import Engine

Shape: TypeAlias = tuple[int, ...]


class MatmulOperation(Operation):
    name = "matmul"
    table: ClassVar[tuple[Argument, ...]] = (
        Argument("src"),
        Argument("weights", parameter="w_md"),
        Argument("dst", Role.OUTPUT),
        Argument("bias", Role.BROADCAST, is_quantisable=False, is_optional=True),
    )

    def check(self, dims: Dims) -> None:
        src, weights, dst = dims["src"], dims["weights"], dims["dst"]
        if error := self.shape_error(src, weights, dst):
            raise InvalidArgument(f"src {src}, weights {weights} and dst {dst}{error}")
        check_factors("matmul", self.tensors, self.attr.accumulation)

    def shape_error(self, src: Shape, weights: Shape, dst: Shape) -> str | None:
        if error := self.batch_error(src[:-2], weights[:-2], dst[:-2]):
            return error
        if min(len(src), len(weights), len(dst)) < 2:
            return " must each have at least 2 dims"
        if (src[-2], src[-1], weights[-1]) != (dst[-2], weights[-2], dst[-1]):
            return " must end in (M, K), (K, N) and (M, N)"
        if any(dim > MAX_DIM for dim in (*src, *weights)):
            return ": a matmul's dims must be below 2**31"
        return None

    def batch_error(self, src: Shape, weights: Shape, dst: Shape) -> str | None:
        if not len(src) == len(weights) == len(dst):
            return " must have one rank"
        if not broadcast_exactly(src, weights, dst):
            return ": the inputs' batch dims must broadcast to dst's"
        return None

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        yield [("src", -2), ("dst", -2)]
        yield [("src", -1), ("weights", -2)]
        yield [("weights", -1), ("dst", -1)]
        rank = self.tensors["weights"].rank
        for d in range(rank - 2):
            yield [(name, d) for name, desc in self.tensors.items() if desc.rank == rank]

    def lower(self, descs: Descs) -> Problem:
        return self.product(descs, self.quantized("dst", descs), self.post_op_stages(descs))

    def product(self, descs: Descs, dst: Quantized, post_ops: tuple[Stage, ...]) -> Matmul:
        src, by_src = hoist_scales(self.quantized("src", descs), [-1])
        weights, by_weights = hoist_scales(self.quantized("weights", descs), [-2])
        return Matmul(
            src=src,
            weights=weights,
            dst=dst,
            stages=(*by_src, *by_weights, *affine(None, self.operand("bias", descs)), *post_ops),
            dynamic=self.attr.is_dynamic and bool(dst.scales),
            offsets=self.operand("offsets", descs),
            attr=self.attr,
        )


def matmul_pd(
    engine: Engine,
    src_md: MemoryDesc,
    w_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    bias_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(src @ weights + bias), with the quantisation that `attr` gives.

    Args:
        engine: The engine to run on.
        src_md: "src", [..., M, K], of a float type or an integer type of 8 or 4 bits.
        w_md: "weights", [..., K, N], likewise. It is fastest in the layout that "any" gives.
        dst_md: "dst", [..., M, N], of any type. The three have one rank, and a batch dim of an
            input may be 1, to broadcast. Each dim is below 2**31, or RUNTIME.
        attr: Scales and zero points of "src", "weights" and "dst", post-ops, and modes.
        bias_md: "bias", which broadcasts against dst as in NumPy: [N], for one. It is not scaled.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    Integer sums are exact, and dst is rounded once.

    >>> import numpy as np, onedpy as od
    >>> engine = od.Engine("cpu")
    >>> x, w, y = (od.MemoryDesc(dims, "f32") for dims in [(1, 3), (3, 2), (1, 2)])
    >>> pd = od.matmul_pd(engine, x, w, y, bias_md=od.MemoryDesc((2,), "f32"))
    >>> args = {name: od.Memory(pd.desc(name), engine) for name in pd.args}
    >>> args |= {"src": np.ones((1, 3), "f4"), "weights": np.ones((3, 2), "f4")}
    >>> pd.create().execute(od.Stream(engine), args | {"bias": np.float32([10, 20])})
    >>> args["dst"].numpy().tolist()
    [[13.0, 23.0]]
    """
    operation = MatmulOperation(attr, src=src_md, weights=w_md, dst=dst_md, bias=bias_md)
    return describe(engine, operation, impl)
