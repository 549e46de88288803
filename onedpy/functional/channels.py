"""`batch_norm`, `group_norm`, `prelu` and `shuffle` in one call."""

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
    declared,
    dst_of,
    like_src,
    order_of,
    own_type,
)
from onedpy.primitives.batch_norm import BatchNormOperation
from onedpy.primitives.channels import AFFINE, STATISTICS, ChannelNormOptions
from onedpy.primitives.checks import MAX_DIM, integer, real
from onedpy.primitives.group_norm import GroupNormOperation
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.prelu import PReluOperation
from onedpy.primitives.shuffle import ShuffleOperation, ShuffleOptions


def batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute weight × (x − mean) / √(variance + eps) + bias, for each channel of x.

    Args:
        x: [N, C, *spatial], an array or a Memory as for `matmul`. The result has its memory order.
        mean, variance: [C], of any float type. If both are None, they are the batch's own.
        weight, bias: [C], of any float type. By default they are 1 and 0.
        eps: What is added to the variance.
        post_ops: As for `matmul`. They follow in the same pass.
        dtype: The result's type. By default it is x's float type of 16 bits or more, or else f32.
        out: An array or a Memory to write the result to, and to return. It may be x.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.batch_norm(np.float32([[5, 5]]), [1, 7], [4, 1], eps=0).tolist()
    [[2.0, -2.0]]
    """
    if (mean is None) != (variance is None):
        raise InvalidArgument("give both mean and variance, or None for both")
    chain, operands = chain_of(post_ops, out)
    vectors = present(mean=mean, variance=variance, gamma=weight, beta=bias)
    given = present(dst=out) | {"src": x} | vectors | operands
    return call(ChannelNormRequest(dtype, eps, True, None, chain), given)[0]


def group_norm(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    post_ops: PostOps = (),
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Normalise each sample's groups of neighbouring channels, and apply weight and bias.

    Args:
        x: [N, C, *spatial], an array or a Memory as for `matmul`. The result has its memory order.
        groups: The number of groups, which divides C.
        weight, bias, eps, post_ops, dtype, out: As for `batch_norm`.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.group_norm(np.float32([[1, 3, 40, 20]]), 2, eps=0).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    chain, operands = chain_of(post_ops, out)
    given = present(dst=out) | {"src": x} | present(gamma=weight, beta=bias) | operands
    return call(ChannelNormRequest(dtype, eps, False, groups, chain), given)[0]


def prelu(
    x: Any, weight: Any, *, post_ops: PostOps = (), dtype: object = None, out: Any = None
) -> Any:
    """Compute x where x > 0, and weight × x elsewhere. The result has x's memory order.

    Args:
        x: An array or a Memory, as for `matmul`.
        weight: A number, or a vector with a slope for each channel, which is x's dim 1. With more
            dims, it broadcasts as in NumPy.
        post_ops, dtype, out: As for `batch_norm`.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.prelu(np.float32([[[-4, 4], [-4, 4]]]), [0.5, 2]).tolist()
    [[[-2.0, 4.0], [-8.0, 4.0]]]
    """
    chain, operands = chain_of(post_ops, out)
    given = present(dst=out) | {"src": x, "weights": weight} | operands
    return call(PReluRequest(dtype, chain), given)[0]


def shuffle(x: Any, groups: int, axis: int = 1, *, dtype: object = None, out: Any = None) -> Any:
    """Take the first channel of each group, then the second, and so on, as ShuffleNet does.

    Args:
        x: An array or a Memory, as for `matmul`. The result has its memory order.
        groups: The number of groups, which divides the channels.
        axis: The dim of the channels.
        dtype: The result's type. By default it is x's, or f32 for one of 4 bits.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.shuffle(np.int8([[1, 2, 3, 11, 12, 13]]), 2).tolist()
    [[1, 11, 2, 12, 3, 13]]
    """
    return call(ShuffleRequest(dtype, groups, axis), present(dst=out) | {"src": x})[0]


@declared
class ChannelNormRequest(NamedTuple):
    dtype: Any
    eps: float
    spans_batch: bool
    groups: int | None
    post_ops: Chain

    def results(self, given: Tensors) -> Tensors:
        return like_src(given, self.dtype)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        vectors = {name: descs[name] for name in (*AFFINE, *STATISTICS) if name in descs}
        images = {name: desc for name, desc in descs.items() if name not in vectors}
        descs = {**at_rank(images, descs["src"].rank), **vectors}
        groups = None if self.spans_batch else integer("groups", self.groups, 1, MAX_DIM)
        options = ChannelNormOptions(real("eps", self.eps, least=0), groups)
        kind = BatchNormOperation if self.spans_batch else GroupNormOperation
        return kind(attr_of(descs, (), self.post_ops), options, **descs), descs


@declared
class PReluRequest(NamedTuple):
    dtype: Any
    post_ops: Chain

    def results(self, given: Tensors) -> Tensors:
        return like_src(given, self.dtype)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        rank, slopes = descs["src"].rank, descs["weights"]
        if slopes.rank == 1 and rank > 2:
            descs = {**descs, "weights": slopes.take([0, *[None] * (rank - 2)])}
        descs = at_rank(descs, rank)
        return PReluOperation(attr_of(descs, (), self.post_ops), **descs), descs


@declared
class ShuffleRequest(NamedTuple):
    dtype: Any
    groups: int
    axis: int

    def results(self, given: Tensors) -> Tensors:
        src = given["src"]
        return dst_of(given, src.shape, self.dtype, own_type(src), order_of(src))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        options = ShuffleOptions.of(self.groups, self.axis, descs["src"].rank)
        return ShuffleOperation(None, options, **descs), descs
