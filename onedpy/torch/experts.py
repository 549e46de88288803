"""A mixture's experts, on grouped matmuls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import onedpy as od
from onedpy.torch import floats, launcher, routing, siblings
from onedpy.torch.grafts import Graft
from onedpy.torch.layer import PackedLayer
from onedpy.torch.schemes import SCHEMES, scheme_named
from onedpy.torch.stored import FLOATS

QUANTISE_INPUTS = tuple(name for name in SCHEMES if scheme_named(name).activations)


class GroupedLinear(PackedLayer):
    """One projection of all the experts: a stack of quantised matrices, and of biases."""

    def forward(self, x: Tensor, ends: Tensor, src_rows: Tensor | None = None) -> Tensor:
        """Multiply each expert's rows, as a QuantizedLinear would.

        Args:
            x: Floats [rows, in_features], sorted by expert, or [tokens, in_features].
            ends: int32 [experts], the row at which each expert's rows end. The result's rows from
                the last end on hold anything.
            src_rows: int32 [rows], the token of each row, if x holds tokens.
        """
        if self.input_order is not None:
            x, src_rows = x if src_rows is None else x[src_rows], None
            x = x.gather(1, self.input_order[launcher.experts_of_rows(x.shape[0], ends)].long())
        return siblings.run([self], x, [ends] if src_rows is None else [ends, src_rows])[0]

    _bare_forward = forward

    def extra_repr(self) -> str:
        """The experts, the features, the bias and the scheme, for the layer's repr."""
        return f"experts={self._shape[0]}, {super().extra_repr()}"


class QuantizedExperts(Graft):
    """The fused experts of a transformers model, quantised. `quantize_` and the loaders make these.

    A call never waits for the device, so a CUDA graph can capture it, and the order of its sums is
    fixed. The module is also an instance of the float module's class, whose gate it applies.

    Attributes:
        gate, up, down: The projections, each with every expert's weights. Experts without a gate
            have no `gate`.
    """

    gate: GroupedLinear
    up: GroupedLinear
    down: GroupedLinear
    act_fn: Any
    has_gate: bool

    # Whether the float class's gate is silu(gate) × up, which the matmul's epilogue can compute.
    _is_swiglu = False
    # The first expert that this rank holds.
    _first = 0
    # The parameters that the float module has, and this one lacks.
    _float_weights = ("gate_up_proj", "up_proj", "down_proj")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Give each token the weighted sum of its experts' outputs.

        Args:
            hidden_states: Floats [tokens, hidden size].
            top_k_index: Integers [tokens, k]. One that names no expert here adds nothing, which is
                how transformers marks another rank's expert.
            top_k_weights: Floats [tokens, k].
        """
        _check_routing(hidden_states, top_k_index, top_k_weights)
        dst_rows, src_rows, ends = routing.route(top_k_index, self.down._shape[0], self._first)
        rows = self._rows(hidden_states, ends, src_rows)
        if getattr(self, "has_post_expert_norm", False):
            experts = launcher.experts_of_rows(rows.shape[0], ends) + self._first
            rows = self._apply_post_expert_norm(rows, experts)  # type: ignore[operator]
        return routing.combine(rows, dst_rows, top_k_weights, hidden_states.dtype)  # type: ignore[no-any-return]

    def _rows(self, x: Tensor, ends: Tensor, src_rows: Tensor) -> Any:
        """Each routed row's output."""
        up, down = self.up, self.down
        if not self.has_gate:
            return down(self.act_fn(up(x, ends, src_rows)), ends)
        is_fused = self._is_swiglu and siblings.can_share([down], x)
        if is_fused and down.scheme not in QUANTISE_INPUTS:
            return down(siblings.gated(nn.functional.silu, self.gate, up, x, ends, src_rows), ends)
        pair, inputs = (self.gate, up), (x, ends, src_rows)
        both = siblings.shared(pair, *inputs) or [layer(*inputs) for layer in pair]
        if is_fused:  # The gate costs nothing in the pass that quantises its result.
            return siblings.run([down], both[0], [ends], up=both[1])[0]
        return down(self._apply_gate(floats.joined(self, both)), ends)  # type: ignore[operator]


def _check_routing(x: Tensor, index: Tensor, weights: Tensor) -> None:
    if not all(isinstance(operand, Tensor) for operand in (x, index, weights)):
        raise od.InvalidArgument("experts take PyTorch tensors, and no other arrays")
    fits = x.ndim == index.ndim == 2 and x.shape[0] == index.shape[0]
    fits = fits and weights.shape == index.shape
    if not (fits and weights.dtype in FLOATS) or index.dtype not in (torch.int32, torch.int64):
        raise od.InvalidArgument(
            f"experts take [tokens, features], and [tokens, k] of int32 or int64 indices and of "
            f"float weights, not {tuple(x.shape)}, {tuple(index.shape)} of {index.dtype} and "
            f"{tuple(weights.shape)} of {weights.dtype}"
        )
    if not x.device == index.device == weights.device:
        raise od.InvalidArgument(
            f"the tokens are on {x.device}, their indices on {index.device} and their weights on "
            f"{weights.device}"
        )
