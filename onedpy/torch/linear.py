"""The quantised linear layer, and the gated MLP that is made of three."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

import onedpy as od
from onedpy.torch import floats, launcher, modes, ops, siblings, weight
from onedpy.torch.layer import PackedLayer
from onedpy.torch.rounding import quantize


class QuantizedLinear(PackedLayer, weight.Holder, nn.Linear):
    """A linear layer for inference, which holds only its quantised, packed weights.

    Make one with `from_float`, `quantize_`, `load_` or a checkpoint's importer such as `from_gptq`.
    It runs on PyTorch's current stream, under `torch.compile` and in CUDA graphs. The packed layout
    belongs to the device, so `.to`, copies and `state_dict()` go through a portable stored format.
    It is an nn.Linear, since a model may choose what to do with a layer by `isinstance`.

    Attributes:
        scheme: One of SCHEMES.
        group_size: How many inputs share a scale, or None for all of them.
        in_features, out_features, bias: As in nn.Linear.

    >>> import torch
    >>> from onedpy.torch import QuantizedLinear
    >>> layer = QuantizedLinear.from_float(torch.nn.Linear(32, 16), "w8a8")
    >>> layer(torch.randn(2, 32)).shape
    torch.Size([2, 16])
    """

    bias: Tensor | None  # type: ignore[assignment]

    # The class of the float layer that this one stands for.
    _float_class: type[nn.Module] = nn.Linear
    _was_frozen = False

    @staticmethod
    def from_float(
        linear: nn.Module, scheme: str, *, group_size: int | None = None
    ) -> QuantizedLinear:
        """Make a layer by rounding a float layer's weights to nearest, on their own device.

        Args:
            linear: An nn.Linear, a Conv1D of transformers, or a subclass that computes the same.
                It is left as it is.
            scheme: One of SCHEMES, which `help(onedpy.torch)` describes.
            group_size: How many inputs share a scale, where the scheme leaves that open.

        Raises:
            InvalidArgument: The layer does more than multiply, or its weights are not finite, are
                sharded or are offloaded.
        """
        floats.check_replaceable(linear)
        values, bias = floats.weight_and_bias(linear)
        format = floats.checked_format(values, bias, scheme, group_size)
        layer = QuantizedLinear(quantize(values, format), bias).train(linear.training)
        layer._float_class, layer._float_type = floats.class_of(linear), values.dtype
        return layer

    def _weight_layer(self) -> QuantizedLinear:
        return self

    def forward(self, x: Any = None, up: Tensor | None = None, **named: Tensor) -> Tensor:  # type: ignore[override]
        """Compute x @ weightᵀ + bias, in x's type. A backward pass through the result raises.

        Args:
            x: Floats of 16 bits or more, [..., in_features], on the layer's device.
            up: A tensor of the result's shape and type. With it, the result is
                silu(x @ weightᵀ + bias) × up, computed in the matmul's kernel.
            named: x, under the name that the float layer had for it.

        Raises:
            InvalidArgument: An operand has the wrong shape, type or device, or has no storage.
        """
        if not (named or is_dynamo_compiling() or modes.is_any_active()):
            # Each attribute that nn.Module has to look for costs a twentieth of the call.
            buffers: dict[str, Any] = self._buffers
            packed, bias = buffers["packed"], buffers.get("bias", self)
            if type(x) is Tensor and not x.is_nested and buffers["input_order"] is None:
                if (y := launcher.repeat(x, packed, bias, up, self._key)) is not None:
                    return y
                if modes.are_plain(x, packed, bias, up):
                    return launcher.linear(x, packed, bias, up, self._key)
        x = only_input(x, named)
        modes.require_tensor(x)
        if x.is_nested:
            return self._forward_nested(x, up)
        bias = self.bias
        if torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
            x, bias, up = modes.operands(x, bias, up)
        if self.input_order is not None and x.ndim and x.shape[-1] == self.in_features:
            x = x.index_select(-1, self.input_order)
        result: Tensor = ops.linear(x, self.packed, bias, up, self._key)
        return result

    # While this is still the class's `forward`, the layer may share a launch with others.
    _bare_forward = forward

    def _forward_nested(self, x: Any, up: Tensor | None) -> Tensor:
        if x.layout != torch.jagged:
            pairs = zip(x.unbind(), [None] * x.size(0) if up is None else up.unbind(), strict=True)
            return torch.nested.as_nested_tensor([self.forward(*pair) for pair in pairs])
        rows = self.forward(x.values(), up if up is None else up.values())
        return torch.nested.nested_tensor_from_jagged(rows, x.offsets(), x.lengths(), x._ragged_idx)

    def _rescale(self, factor: float) -> None:
        """Multiplies the weight by a power of two, if the scales can hold that exactly."""
        stored = self._unpack()
        name = "global_scale" if stored.format.recipe.has_global_scale else "scales"
        old = stored.tensors[name]
        if stored.format.scale_dtype == "e8m0":
            exact = old.double() + math.log2(factor)
        else:
            exact = old.double() * factor
        if not exact.to(old.dtype).double().equal(exact):
            weight.refuse_write()
        self._overwrite(stored.replaced(name, exact.to(old.dtype)))


def only_input(x: Tensor | None, named: dict[str, Tensor]) -> Tensor:
    """A module's one input, whether that came by position or by name."""
    inputs = [*named.values()] if x is None else [x, *named.values()]
    if len(inputs) != 1:
        raise TypeError(f"expected one input, got {len(inputs)}")
    return inputs[0]


class GatedMLP(nn.Module):
    """down_proj(silu(gate_proj(x)) × up_proj(x)), with silu and × fused into gate_proj's kernel.

    `quantize_(model, scheme, fuse=LlamaMLP)` makes these for a whole model.

    Args:
        gate_proj: A QuantizedLinear; anything else raises InvalidArgument.
        up_proj, down_proj: Any modules.

    It runs unfused while `gate_proj` has hooks, which must see that layer's own output, and once
    `gate_proj` has been replaced by a module of another kind.
    """

    _float_class: type[nn.Module] | None = None

    def __init__(self, gate_proj: nn.Module, up_proj: nn.Module, down_proj: nn.Module) -> None:
        super().__init__()
        if not isinstance(gate_proj, QuantizedLinear):
            raise od.InvalidArgument(f"gate_proj must be a QuantizedLinear, not {gate_proj!r}")
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj

    def forward(self, x: Any = None, **named: Tensor) -> Tensor:
        """Apply the MLP to x, which may also come under the float module's name for it."""
        x = only_input(x, named)
        gate, up = self.gate_proj, self.up_proj
        if siblings.can_share((gate, up), x) and gate._shape == up._shape:
            middle = siblings.run((gate, up), x, (), is_gated=True)[0]
        elif isinstance(gate, QuantizedLinear) and not siblings.has_hooks(gate):
            middle = gate(x, up(x))
        else:
            middle = nn.functional.silu(gate(x)) * up(x)
        result: Tensor = self.down_proj(middle)
        return result
