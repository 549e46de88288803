"""An embedding that reads its rows from a quantised layer, which may also be the output head."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

import onedpy as od
from onedpy.functional.guards import TensorCall
from onedpy.runtime.launch import Address
from onedpy.torch import chain, modes, state, weight
from onedpy.torch.grafts import Graft
from onedpy.torch.linear import QuantizedLinear
from onedpy.torch.packed import LOOKUP, Packing, format_of


class QuantizedEmbedding(Graft, weight.Holder, nn.Embedding):
    """An embedding for inference. `quantize_(model, scheme, embeddings=True)` makes these.

    The module is also an instance of the float module's class, whose own `forward` still runs.

    Attributes:
        table: The QuantizedLinear that holds the weights. A tied output head is this same layer.
    """

    table: QuantizedLinear

    def _weight_layer(self) -> QuantizedLinear:
        return self.table

    def forward(self, input: Tensor) -> Tensor:
        """Look up the rows, and dequantise only those."""
        modes.require_tensor(input)
        table = self.table
        rows: Tensor = _embedding(
            input, table.packed, table.input_order, table._key, table._weight_type()
        )
        return rows

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = state.markers(self.table._weight_type())["weight"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        others = dict(state_dict)
        state.take(others, prefix)
        super()._load_from_state_dict(others, prefix, *rest)


@torch.library.custom_op("onedpy::embedding", mutates_args=())
def _embedding(
    ids: Tensor, packed: Tensor, order: Tensor | None, key: str, dtype: torch.dtype
) -> Tensor:
    packing = Packing.find(key, packed.device)
    packing.check(packed)
    format = packing.format
    if ids.dtype not in (torch.int32, torch.int64) or ids.device != packed.device:
        raise od.InvalidArgument(
            f"the input is {ids.dtype} on {ids.device}, expected int32 or int64 on {packed.device}"
        )
    if not ids.numel():
        return packed.new_empty((*ids.shape, format.in_features), dtype=dtype)
    flat = ids.flatten()
    # This raises for an index that is out of range, as nn.Embedding does.
    packed[:1].expand(format.out_features).index_select(0, flat)

    def plan() -> TensorCall:
        result = (len(flat), format.in_features), dtype
        return _planner(packing, ids.dtype, dtype).call([len(flat)], [result], packed.device)

    (rows,) = chain.run(("embedding", key, dtype, len(flat)), [packed, flat], plan)
    rows = rows.view(*ids.shape, format.in_features)
    return rows if order is None else rows.index_select(-1, order.argsort())


@lru_cache(chain.MAX_PLANNERS)
def _planner(packing: Packing, ids: torch.dtype, dtype: torch.dtype) -> chain.PrimitivePlanner:
    sections = packing.sections().items()
    places = {LOOKUP[name]: Address("packed", at) for name, (_, at) in sections if name in LOOKUP}
    pd = packing.lookup_pd(ids, dtype)
    return chain.PrimitivePlanner(pd, ("packed", "indices", "dst"), ("indices",), places)


@_embedding.register_fake
def _(ids: Tensor, packed: Tensor, order: Tensor | None, key: str, dtype: torch.dtype) -> Tensor:
    return packed.new_empty((*ids.shape, format_of(key).in_features), dtype=dtype)
