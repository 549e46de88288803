"""`eltwise` and `binary` in one call."""

from __future__ import annotations

from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import PostOps, chain_of, present
from onedpy.functional.requests import (
    Chain,
    Tensors,
    at_rank,
    attr_of,
    broadcast,
    declared,
    dst_of,
    float_type,
    like_src,
    order_of,
)
from onedpy.primitives.binary import BinaryOperation
from onedpy.primitives.eltwise import EltwiseOperation
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.post_ops import Eltwise, binary_algorithm


def eltwise(
    x: Any,
    alg: str,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Apply a function to each element. The result has x's memory order.

    Args:
        x: An array or a Memory, as for `matmul`.
        alg, alpha, beta: The function, such as "relu", "silu" or "gelu_erf", and its parameters.
            `Eltwise` lists them all.
        post_ops: As for `matmul`. They follow in the same pass.
        dtype: The result's type. By default it is x's float type of 16 bits or more, or else f32.
        out: An array or a Memory to write the result to, and to return. It may be x.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> gate, up = np.float32([-1, 2]), np.float32([10, 10])
    >>> od.eltwise(gate, "relu", post_ops=[("mul", up)]).tolist()
    [0.0, 20.0]
    """
    chain, operands = chain_of(post_ops, out)
    request = EltwiseRequest(dtype, alg, alpha, beta, chain)
    return call(request, present(dst=out) | {"src": x} | operands)[0]


def binary(
    a: Any, b: Any, alg: str, *, post_ops: PostOps = (), dtype: object = None, out: Any = None
) -> Any:
    """Apply a function to each pair of elements, with NumPy's broadcasting.

    Args:
        a, b: Arrays or Memories, as for `matmul`, or numbers.
        alg: add, sub, mul, div, min or max; or ge, gt, le, lt, eq or ne, which give 0 or 1.
        post_ops: As for `matmul`. They follow in the same pass.
        dtype: The result's type. By default it is the inputs' float type of 16 bits or more, or
            the narrowest that holds both, or else f32. An input without dims yields to the other.
        out: An array or a Memory to write the result to, and to return. It may be a or b.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.binary(np.float32([[10], [20]]), [1, 2], "add").tolist()
    [[11.0, 12.0], [21.0, 22.0]]
    """
    chain, operands = chain_of(post_ops, out)
    given = present(dst=out) | {"src": a, "src_1": b} | operands
    return call(BinaryRequest(dtype, alg, chain), given)[0]


@declared
class EltwiseRequest(NamedTuple):
    dtype: Any
    alg: str
    alpha: float | None
    beta: float | None
    post_ops: Chain

    def results(self, given: Tensors) -> Tensors:
        return like_src(given, self.dtype)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        descs = at_rank(descs, descs["src"].rank)
        attr, function = attr_of(descs, (), self.post_ops), Eltwise(self.alg, self.alpha, self.beta)
        return EltwiseOperation(attr, function, **descs), descs


@declared
class BinaryRequest(NamedTuple):
    dtype: Any
    alg: str
    post_ops: Chain

    def results(self, given: Tensors) -> Tensors:
        inputs = a, b = given["src"], given["src_1"]
        if (shape := broadcast(a.shape, b.shape)) is None:
            raise InvalidArgument(f"a has dims {a.shape} and b {b.shape}: they must broadcast")
        dtype = float_type(*(x.dtype for x in inputs if x.shape or not shape))
        return dst_of(given, shape, self.dtype, dtype, order_of(a) if a.shape == shape else None)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        descs = at_rank(descs, descs["dst"].rank)
        attr = attr_of(descs, (), self.post_ops)
        return BinaryOperation(attr, binary_algorithm(self.alg), **descs), descs
