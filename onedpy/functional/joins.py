"""`concat`, `add_n` and `inner_product` in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import PostOps, chain_of, frozen, parameters, present
from onedpy.functional.products import product_type
from onedpy.functional.requests import (
    Chain,
    Tensors,
    at_rank,
    attr_of,
    declared,
    dim_of,
    dst_of,
    float_type,
    order_of,
    own_type,
    with_rank,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.concat import ConcatOperation
from onedpy.primitives.inner_product import InnerProductOperation
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.sources import source_names
from onedpy.primitives.sum import SumOperation, checked_factors


def concat(arrays: Sequence[Any], axis: int = 0, *, dtype: object = None, out: Any = None) -> Any:
    """Join arrays along an axis. The result has the first one's memory order.

    Args:
        arrays: A list of arrays or Memories, as for `matmul`, whose other dims are equal.
        axis: The dim to join along.
        dtype: The result's type. By default it is the arrays' own if they have one of 8 bits or
            more, and otherwise as for `binary`.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.concat([np.int8([[1], [2]]), np.int8([[3, 4], [5, 6]])], axis=1).tolist()
    [[1, 3, 4], [2, 5, 6]]
    """
    return call(ConcatRequest(dtype, axis), present(dst=out) | _by_name(arrays))[0]


def add_n(
    arrays: Sequence[Any],
    scales: Sequence[float] | None = None,
    *,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute Σ scales[i] × arrays[i] in f32, or f64. It has the first one's memory order.

    Args:
        arrays: A list of arrays or Memories, as for `matmul`, with equal dims.
        scales: A list with a number for each. By default they are 1.
        post_ops: As for `matmul`. They follow in the same pass.
        dtype: The result's type. By default it is as for `binary`.
        out: An array or a Memory to write the result to, and to return. It may be one of `arrays`.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.add_n([np.float32([1, 2]), np.float32([4, 8])], [10, 0.5]).tolist()
    [12.0, 24.0]
    """
    chain, operands = chain_of(post_ops, out)
    request = SumRequest(dtype, frozen(scales), chain)
    return call(request, present(dst=out) | _by_name(arrays) | operands)[0]


def inner_product(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    scales: Mapping[str, Any] | None = None,
    zero_points: Mapping[str, Any] | None = None,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute post_ops(x @ weightsᵀ + bias), where all the dims after the first are summed over.

    Args:
        x: [N, IC, *spatial], an array or a Memory as for `matmul`.
        weights: [OC, IC, *spatial], as PyTorch's `linear` has them.
        bias: [OC], or anything else that broadcasts against the result, which is [N, OC].
        scales, zero_points: As for `matmul`, except that a vector for "weights" runs along OC.
        post_ops, dtype, out: As for `matmul`.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> x, weights = np.int8([[[1, 2]]]), np.int8([[[1, 1]], [[10, 100]]])
    >>> od.inner_product(x, weights, scales={"weights": [1, 0.5]}).tolist()
    [[3.0, 105.0]]
    """
    chain, operands = chain_of(post_ops, out)
    given = present(dst=out) | {"src": x, "weights": weights} | present(bias=bias)
    given = given | parameters(scales, zero_points) | operands
    return call(InnerProductRequest(dtype, chain), given)[0]


def _by_name(arrays: object) -> dict[str, Any]:
    if not isinstance(arrays, (list, tuple)) or not arrays:
        raise InvalidArgument(f"arrays must be a list of one array or more, not {arrays!r}")
    return dict(zip(source_names(len(arrays)), arrays, strict=True))


def _sources(by_name: Mapping[str, Any]) -> list[Any]:
    return [by_name[name] for name in source_names(sum(n.startswith("src") for n in by_name))]


@declared
class ConcatRequest(NamedTuple):
    dtype: Any
    axis: int

    def results(self, given: Tensors) -> Tensors:
        first, sources = given["src"], _sources(given)
        axis, shapes = dim_of(self.axis, first), [source.shape for source in sources]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        if any(len(s) <= axis or (s[:axis], s[axis + 1 :]) != (before, after) for s in shapes):
            raise InvalidArgument(f"arrays have dims {shapes}: they may differ only in dim {axis}")
        types = {source.dtype for source in sources}
        default = own_type(first) if len(types) == 1 else float_type(*types)
        shape = *before, sum(s[axis] for s in shapes), *after
        return dst_of(given, shape, self.dtype, default, order_of(first))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        axis = dim_of(self.axis, given["src"])
        return ConcatOperation(None, axis, _sources(descs), descs["dst"]), descs


@declared
class SumRequest(NamedTuple):
    dtype: Any
    factors: Any
    post_ops: Chain

    def results(self, given: Tensors) -> Tensors:
        first, default = given["src"], float_type(*(source.dtype for source in _sources(given)))
        return dst_of(given, first.shape, self.dtype, default, order_of(first))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        sources, descs = _sources(descs), at_rank(descs, max(d.rank for d in _sources(descs)))
        attr, factors = (
            attr_of(descs, (), self.post_ops),
            checked_factors(self.factors, len(sources)),
        )
        return SumOperation(attr, factors, sources, descs["dst"]), descs


@declared
class InnerProductRequest(NamedTuple):
    dtype: Any
    post_ops: Chain

    def results(self, given: Tensors) -> Tensors:
        x, weights = given["src"].shape, given["weights"].shape
        if len(x) < 2 or x[1:] != weights[1:]:
            raise InvalidArgument(
                f"x has dims {x} and weights {weights}: they must be [N, IC, *spatial] and "
                "[OC, IC, *spatial]"
            )
        return dst_of(given, (x[0], weights[0]), self.dtype, product_type(given, self.post_ops))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        rank = descs["src"].rank

        def lifted(name: str, desc: MemoryDesc) -> MemoryDesc:
            if name.startswith("weights") and desc.rank == 1:
                return desc.take([0, *[None] * (rank - 1)])
            return with_rank(name, desc, rank if name.startswith(("src", "weights")) else 2)

        descs = {name: lifted(name, desc) for name, desc in descs.items()}
        return InnerProductOperation(attr_of(descs, (), self.post_ops), **descs), descs
