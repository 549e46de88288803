"""`matmul` in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import PostOps, chain_of, group_sizes, parameters
from onedpy.functional.requests import (
    Chain,
    Groups,
    Tensors,
    attr_of,
    broadcast,
    declared,
    dst_of,
    float_type,
    with_rank,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives.matmul import MatmulOperation
from onedpy.primitives.operation import Descs, Operation


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    scales: Mapping[str, Any] | None = None,
    zero_points: Mapping[str, Any] | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute post_ops(a @ b + bias) in one primitive, with NumPy's rules for shapes.

    A tensor may be a NumPy, PyTorch, CuPy or JAX array, a Memory, or a list. `out`, or else the
    first array, decides the result's library and the stream. All arrays must be on one device.

    Args:
        a: [..., M, K] or [K], of a float type or an integer type of 8 or 4 bits.
        b: [..., K, N] or [K], likewise. Batch dims broadcast.
        bias: A number, or a tensor that broadcasts against the result.
        scales: Scales by tensor: "src" for a, "weights" for b, and "dst". Each is a number, or a
            tensor that broadcasts against its own. They multiply the inputs and divide the result.
        zero_points: Likewise. They are subtracted from the inputs and added to the result.
        groups: By tensor, how many neighbours along its last two dims share a scale and a zero
            point. The last two dims of those then count groups.
        post_ops: Each is an Eltwise, a Sum into `out`, or a Binary algorithm with its operand,
            such as ("mul", up).
        dtype: The result's type. By default it is the inputs' float type of 16 bits or more, or
            the narrowest that holds both. Plain integers give s32, and everything else f32.
        out: An array or a Memory to write the result to, and to return.

    Raises:
        InvalidArgument: The shapes, types or devices do not fit together, a number is outside its
            type's range, or a PyTorch tensor requires a gradient.

    >>> import numpy as np, onedpy as od
    >>> a, b = np.int8([[1, 2]]), np.int8([[3, -3], [4, -4]])
    >>> od.matmul(a, b)
    array([[ 11, -11]], dtype=int32)
    >>> od.matmul(a, b, bias=1, scales={"weights": [0.5, 2]}, post_ops=[od.Eltwise("relu")])
    array([[6.5, 0. ]], dtype=float32)
    """
    given = {"src": a, "weights": b} if out is None else {"dst": out, "src": a, "weights": b}
    if bias is not None:
        given["bias"] = bias
    if scales is not None or zero_points is not None:
        given.update(parameters(scales, zero_points))
    if dtype is None and groups is None and type(post_ops) is tuple and not post_ops:
        return call(_PLAIN_MATMUL, given)[0]
    chain, operands = chain_of(post_ops, out)
    return call(MatmulRequest(dtype, group_sizes(groups), chain), given | operands)[0]


@declared
class MatmulRequest(NamedTuple):
    dtype: Any = None
    groups: Groups = ()
    post_ops: Chain = ()

    def results(self, given: Tensors) -> Tensors:
        a, b = given["src"].shape, given["weights"].shape
        if not (a and b) or a[-1] != b[-2 if len(b) > 1 else 0]:
            raise InvalidArgument(f"a has dims {a} and b {b}: they must end in (M, K) and (K, N)")
        if (batch := broadcast(a[:-2], b[:-2])) is None:
            raise InvalidArgument(f"a has dims {a} and b {b}: their batch dims must broadcast")
        shape = *batch, *a[-2:-1], *b[1:][-1:]
        return dst_of(given, shape, self.dtype, product_type(given, self.post_ops))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        """A 1-D `a` is a row and a 1-D `b` a column. The result then lacks that dim of 1."""
        has_m, has_n = (len(given[name].shape) > 1 for name in ("src", "weights"))
        rank = len(given["dst"].shape) + 2 - has_m - has_n

        def lifted(name: str, desc: MemoryDesc) -> MemoryDesc:
            if name.startswith("src") or (name.startswith("weights") and has_n):
                return with_rank(name, desc, rank)
            if name.startswith("weights"):
                return with_rank(name, desc, 1).take([0, None]).with_rank(rank)
            axes: list[int | None] = list(range(rank - 2 + has_m + has_n))
            if not has_m:
                axes.insert(rank - 2, None)
            desc = with_rank(name, desc, max(len(given["dst"].shape), 1))
            return desc if has_m and has_n else desc.take(axes + [None] * (not has_n))

        descs = {name: lifted(name, desc) for name, desc in descs.items()}
        tensors = {name: descs.get(name) for name in ("src", "weights", "dst", "bias")}
        return MatmulOperation(attr_of(descs, self.groups, self.post_ops), **tensors), descs


def product_type(given: Tensors, post_ops: Chain) -> DataType:
    """The default type of sums of products. Those of integers, with nothing after them, are s32."""
    types = given["src"].dtype, given["weights"].dtype
    is_plain = not (post_ops or any(name.endswith(("_scales", "bias")) for name in given))
    return DataType.s32 if is_plain and all(t.is_integer for t in types) else float_type(*types)


_PLAIN_MATMUL = MatmulRequest()
