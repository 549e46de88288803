"""Layers that read the same input, run together: q, k and v, or a gate and its up projection.

The input is quantised once, and with few rows one kernel computes all the results. Each layer keeps
its own weights, so a layer with hooks, or one that has been wrapped or replaced, is simply called.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as hooks

from onedpy.torch import launcher, modes, ops

SILU_CLASSES = (
    ("torch.nn.modules.activation", "SiLU"),
    ("transformers.activations", "SiLUActivation"),
)


def shared(layers: Sequence[Any], x: Any, *routing: Tensor) -> list[Tensor] | None:
    """`[layer(x, *routing) for layer in layers]`, or None if they must be called one by one."""
    # Dynamo cannot pop from an operator's own list.
    return [*run(layers, x, routing)] if can_share(layers, x) else None


def gated(activation: Callable[[Any], Any], gate: Any, up: Any, x: Any, *routing: Tensor) -> Any:
    """`activation(gate(x, *routing)) * up(x, *routing)`."""
    if not can_share((gate, up), x):
        return activation(gate(x, *routing)) * up(x, *routing)
    if gate._shape == up._shape and _is_silu(activation):
        return run((gate, up), x, routing, is_gated=True)[0]
    first, second = run((gate, up), x, routing)
    return activation(first) * second


def run(
    layers: Sequence[Any],
    x: Tensor,
    routing: Sequence[Tensor],
    *,
    up: Tensor | None = None,
    is_gated: bool = False,
) -> list[Tensor]:
    """The layers' matmuls, as `launcher.linears` describes."""
    packed, biases, keys, biased = [], [], [], 0
    for i, layer in enumerate(layers):
        buffers = layer._buffers
        bias = buffers["bias"] if "bias" in buffers else layer.bias  # noqa: SIM401
        packed.append(buffers["packed"])
        keys.append(layer._key)
        if bias is not None:
            biases.append(bias)
            biased += 2**i
    joined = launcher.SEPARATOR.join(keys)
    if not (is_dynamo_compiling() or modes.is_any_active()):
        arguments = x, up, packed, biases, routing, joined, biased, is_gated
        if type(x) is Tensor and (results := launcher.repeat_linears(*arguments)):
            return results
        if modes.are_plain(x, up, *packed, *biases, *routing):
            return launcher.linears(*arguments)
    elif torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        x, biases = modes.operand(x), [modes.operand(bias) for bias in biases]
    return ops.linears(x, up, packed, biases, list(routing), joined, biased, is_gated)  # type: ignore[no-any-return]


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook, the module's own or a global one, would see a call of the module."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or _has_global_hooks()


def can_share(layers: Sequence[Any], x: Any) -> bool:
    """Whether `run` may stand in for calls of these layers."""
    if not isinstance(x, Tensor) or x.is_nested or _has_global_hooks():
        return False
    for layer in layers:
        if not _is_matmul(layer) or layer._buffers["input_order"] is not None:
            return False
    # vmap can loop over an operator only if that takes no list of tensors.
    return not torch._C._are_functorch_transforms_active()


def _is_matmul(layer: Any) -> bool:
    kind = type(layer)
    is_ours = hasattr(kind, "_bare_forward") and kind.forward is kind._bare_forward
    return is_ours and _runs_only_forward(layer)


def _is_silu(activation: Any) -> bool:
    if activation is nn.functional.silu:
        return True
    kind = type(activation)
    return (kind.__module__, kind.__name__) in SILU_CLASSES and _runs_only_forward(activation)


def _runs_only_forward(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def _has_global_hooks() -> bool:
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
