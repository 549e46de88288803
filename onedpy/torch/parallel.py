"""Layers that are split between the ranks of a torch.distributed group."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

import onedpy as od
from onedpy.torch import grafts, shards, surgery
from onedpy.torch.experts import GroupedLinear, QuantizedExperts
from onedpy.torch.linear import QuantizedLinear
from onedpy.torch.stored import Stored


class _ParallelLinear(QuantizedLinear):
    """One rank's part of a layer."""

    group: dist.ProcessGroup | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return _copy_sharing_group(self, memo)  # type: ignore[no-any-return]


class ColumnParallelLinear(_ParallelLinear):
    """A layer that takes the whole input, and computes this rank's share of the output features.

    Args:
        layer: The whole QuantizedLinear, the same on every rank. This rank's part is copied.
        group: The torch.distributed group to split it over. By default it is the world.
        gather: Whether to all-gather the shares, so that every rank gets the whole output.

    Raises:
        InvalidArgument: The shares would be unequal, or would cut a block of scales.
    """

    def __init__(
        self,
        layer: QuantizedLinear,
        group: dist.ProcessGroup | None = None,
        *,
        gather: bool = False,
    ) -> None:
        stored, features = _shard(shards.outputs, layer, "out_features", group)
        super().__init__(stored, None if layer.bias is None else layer.bias[features])
        self.group, self.gather = group, gather
        self._follow(layer)

    def forward(self, x: Any = None, up: Tensor | None = None, **named: Tensor) -> Tensor:  # type: ignore[override]
        """As `QuantizedLinear.forward`. `up` is this rank's share, even with `gather`."""
        share = super().forward(x, up, **named)
        if not self.gather:
            return share
        shares = [torch.empty_like(share) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(shares, share.detach(), self.group)
        # Keep the autograd node, so that a backward pass still raises.
        shares[dist.get_rank(self.group)] = share
        return torch.cat(shares, -1)


class RowParallelLinear(_ParallelLinear):
    """A layer that takes this rank's share of the input features, and gives the whole output.

    Args:
        layer: The whole QuantizedLinear, the same on every rank. This rank's part is copied.
        group: The torch.distributed group to split it over. By default it is the world.

    Raises:
        InvalidArgument: The shares would be unequal or would cut a group of scales, or the layer
            has GPTQ's act-order.
    """

    def __init__(self, layer: QuantizedLinear, group: dist.ProcessGroup | None = None) -> None:
        stored, _ = _shard(shards.inputs, layer, "in_features", group)
        super().__init__(stored, layer.bias if dist.get_rank(group) == 0 else None)
        self.group = group
        self._follow(layer)

    def forward(self, x: Any = None, up: Tensor | None = None, **named: Tensor) -> Tensor:  # type: ignore[override]
        """Multiply this rank's share of x, and all-reduce. With `up`, give silu(that) × up."""
        total = super().forward(x, **named)
        dist.all_reduce(total.detach(), group=self.group)
        return total if up is None else torch.nn.functional.silu(total) * up


class ParallelExperts(QuantizedExperts):
    """Experts of which this rank holds an equal share. Make them with `shard_experts`.

    Every rank takes all of the tokens, and gets the whole output by an all-reduce in its type.
    """

    group: dist.ProcessGroup | None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """As `QuantizedExperts.forward`, with the indices of the whole mixture."""
        total = super().forward(hidden_states, top_k_index, top_k_weights)
        dist.all_reduce(total.detach(), group=self.group)
        return total

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return _copy_sharing_group(self, memo)  # type: ignore[no-any-return]


def shard_experts(
    experts: QuantizedExperts, group: dist.ProcessGroup | None = None
) -> ParallelExperts:
    """Copy this rank's share of a mixture's experts, to be put in the whole mixture's place.

    Args:
        experts: The whole QuantizedExperts, the same on every rank.
        group: The torch.distributed group to split them over. By default it is the world.

    Raises:
        InvalidArgument: The shares would be unequal.
    """
    if not isinstance(experts, QuantizedExperts) or isinstance(experts, ParallelExperts):
        raise od.InvalidArgument(f"experts must be a whole QuantizedExperts, not {experts!r}")
    start, stop = _share(experts.down._shape[0], "experts", group)
    share: ParallelExperts = grafts.blank(ParallelExperts, experts._float_class)
    for name, whole in experts.named_children():
        if isinstance(whole, GroupedLinear):
            bias = None if whole.bias is None else whole.bias[start:stop]
            layer = GroupedLinear(shards.experts(whole._unpack(), start, stop), bias)
            layer._follow(whole)
            layer._stand_in()
            share.add_module(name, layer)
    surgery.inherit(share, experts)
    share.group, share._first = group, start
    return share


def _copy_sharing_group(module: Any, memo: dict[int, Any]) -> Any:
    memo[id(module.group)] = module.group
    clone = memo[id(module)] = object.__new__(type(module))
    clone.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return clone


def _shard(
    cut: Callable[[Stored, int, int], Stored],
    layer: QuantizedLinear,
    features: str,
    group: dist.ProcessGroup | None,
) -> tuple[Stored, slice]:
    """This rank's shard of a layer, and its range of features.

    Shards must be equal, so that a column-parallel layer's outputs are a row-parallel one's inputs.
    """
    if type(layer) is not QuantizedLinear:
        raise od.InvalidArgument(f"layer must be a whole QuantizedLinear, not {layer!r}")
    start, stop = _share(getattr(layer, features), features, group)
    return cut(layer._unpack(), start, stop), slice(start, stop)


def _share(count: int, what: str, group: dist.ProcessGroup | None) -> tuple[int, int]:
    """Where this rank's share of `count` things starts and stops."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise od.InvalidArgument("this process is not in the group")
    if count % ranks:
        raise od.InvalidArgument(f"{ranks} ranks cannot share {count} {what}")
    return rank * count // ranks, (rank + 1) * count // ranks
