"""PyTorch's modes: when a layer may go round the dispatcher, and what autocast does to it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onedpy.errors import InvalidArgument


def is_any_active() -> bool:
    """Whether autocast, a tracer, a transform or a mode must see each operator."""
    core = torch._C
    return bool(
        core._is_any_autocast_enabled()
        or core._len_torch_dispatch_stack()
        or core._len_torch_function_stack()
        or core._is_tracing()
        or core._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def are_plain(*operands: object) -> bool:
    """Whether all are None or ordinary tensors with data, of which autograd need not keep track."""
    for operand in operands:
        if operand is None:
            continue
        if type(operand) is not Tensor or operand.is_meta:
            return False
        if operand.requires_grad and torch.is_grad_enabled():
            return False
    return True


def require_tensor(x: object) -> None:
    """torch.fx's proxies pass for tensors, as they have any attribute."""
    if not hasattr(x, "is_nested"):
        raise InvalidArgument(f"the input must be a tensor, not a {type(x).__name__}")


def operands(
    x: Tensor, bias: Tensor | None, up: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The operands in the types that autocast gives nn.Linear's. A tangent is refused."""
    return operand(x), bias if bias is None else operand(bias), up if up is None else operand(up)


def operand(tensor: Tensor) -> Tensor:
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise RuntimeError(
            "onedpy's quantised layers are for inference and have no forward-mode derivative: "
            "detach their inputs, or call dequantize_() first"
        )
    device = tensor.device.type
    is_eligible = device != "meta" and tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
