"""The operators through which tracers and autograd see a layer."""

from typing import Any

import torch
from torch import Tensor

from onedpy.functional import torch_op  # noqa: F401  (An exported program may call its operator.)
from onedpy.torch import launcher
from onedpy.torch.packed import format_of

_library = torch.library.Library("onedpy", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("linear(Tensor x, Tensor packed, Tensor? bias, Tensor? up, str key) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl("linear", launcher.linear, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "linears(Tensor x, Tensor? up, Tensor[] packed, Tensor[] biases, Tensor[] routing, str keys, "
    "int biased, bool is_gated) -> Tensor[]"
)
_library.impl("linears", launcher.linears, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
linear = torch.ops.onedpy.linear.default
linears = torch.ops.onedpy.linears.default


@torch.library.register_fake("onedpy::linear", lib=_library)  # type: ignore[untyped-decorator]
def _(x: Tensor, packed: Tensor, bias: Tensor | None, up: Tensor | None, key: str) -> Tensor:
    format = format_of(key)
    return x.new_empty(launcher.checked_shape(x, packed, bias, up, (), format.shape))


@torch.library.register_fake("onedpy::linears", lib=_library)  # type: ignore[untyped-decorator]
def _(
    x: Tensor,
    up: Tensor | None,
    packed: list[Tensor],
    biases: list[Tensor],
    routing: list[Tensor],
    keys: str,
    biased: int,
    is_gated: bool,
) -> list[Tensor]:
    results = [
        x.new_empty(launcher.checked_shape(x, buffer, bias, None, routing, format_of(key).shape))
        for key, buffer, bias in launcher.unzipped(keys, packed, biases, biased)
    ]
    return results[:1] if is_gated else results


@torch.library.custom_op("onedpy::no_gradient", mutates_args=())
def no_gradient(grad: Tensor, shape: list[int]) -> Tensor:
    """Raises when it runs. torch.compile traces a backward pass even if nobody asks for one."""
    raise RuntimeError(
        "onedpy's quantised layers and attention are for inference and have no backward pass: "
        "detach their outputs, or train before putting them in the model"
    )


@no_gradient.register_fake
def _(grad: Tensor, shape: list[int]) -> Tensor:
    return grad.new_empty(shape)


def _keep_shapes(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    def shape(value: object) -> object:
        if isinstance(value, list) and all(isinstance(item, Tensor) for item in value):
            return [item.shape for item in value]
        return value.shape if isinstance(value, Tensor) else None

    ctx.shapes = [shape(value) for value in inputs]


def _backward(ctx: Any, grad: Tensor | list[Tensor], *_: object) -> tuple[Any, ...]:
    first = grad[0] if isinstance(grad, list) else grad

    def refusal(is_needed: Any, shape: Any) -> Any:
        if isinstance(shape, list):
            return list(map(refusal, is_needed, shape))
        return no_gradient(first, shape) if is_needed and shape is not None else None

    return tuple(map(refusal, ctx.needs_input_grad, ctx.shapes))


def refuse_backward(name: str, library: torch.library.Library) -> None:
    """Make a backward pass through an operator raise, when it runs."""
    torch.library.register_autograd(name, _backward, setup_context=_keep_shapes, lib=library)


for _name in ("onedpy::linear", "onedpy::linears"):
    refuse_backward(_name, _library)
