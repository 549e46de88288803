"""The custom op behind every layer, through which torch.compile and CUDA graphs see it."""

import json
from typing import Any

import torch
from torch import Tensor

import onedpy as od
from onedpy.torch.packed import Packing
from onedpy.torch.product import product


@torch.library.custom_op("onedpy::linear", mutates_args=())
def linear(x: Tensor, packed: Tensor, bias: Tensor | None, up: Tensor | None, key: str) -> Tensor:
    """x @ weightᵀ + bias, or silu of that times `up`. `key` says how the weight is packed."""
    packing = Packing.find(key, packed.device)
    _check(x, packed, bias, up, packing.format.in_features, packing.format.out_features)
    multiply = product(packing, x.dtype, None if bias is None else bias.dtype, up is not None)
    return multiply(x, packed, bias, up)


@linear.register_fake
def _(x: Tensor, packed: Tensor, bias: Tensor | None, up: Tensor | None, key: str) -> Tensor:
    format = json.loads(key)[0]
    _check(x, packed, bias, up, format["in_features"], format["out_features"])
    return x.new_empty((*x.shape[:-1], format["out_features"]))


@torch.library.custom_op("onedpy::no_gradient", mutates_args=())
def no_gradient(grad: Tensor, shape: list[int]) -> Tensor:
    """Raises when it runs. torch.compile traces a backward pass even if nobody asks for one."""
    raise RuntimeError(
        "onedpy's quantised layers are for inference and have no backward pass: detach their "
        "outputs, or train before quantize_()"
    )


@no_gradient.register_fake
def _(grad: Tensor, shape: list[int]) -> Tensor:
    return grad.new_empty(shape)


def _keep_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [value.shape if isinstance(value, Tensor) else None for value in inputs]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = zip(ctx.needs_input_grad, ctx.shapes, strict=True)
    return tuple(no_gradient(grad, shape) if is_needed else None for is_needed, shape in needs)


linear.register_autograd(_backward, setup_context=_keep_shapes)


def _check(
    x: Tensor, packed: Tensor, bias: Tensor | None, up: Tensor | None, k: int, n: int
) -> None:
    if x.ndim == 0 or x.shape[-1] != k or not x.is_floating_point() or x.element_size() < 2:
        raise od.InvalidArgument(
            f"the input is {x.dtype} of shape {tuple(x.shape)}, "
            f"expected floats of 16 bits or more with {k} features"
        )
    if up is not None and (up.shape != (*x.shape[:-1], n) or up.dtype != x.dtype):
        raise od.InvalidArgument(
            f"up is {up.dtype} of shape {tuple(up.shape)}, "
            f"expected {x.dtype} of shape {(*x.shape[:-1], n)}"
        )
    for name, tensor in (("the input", x), ("bias", bias), ("up", up)):
        if tensor is not None and tensor.device != packed.device:
            raise od.InvalidArgument(f"{name} is on {tensor.device}, the layer on {packed.device}")
