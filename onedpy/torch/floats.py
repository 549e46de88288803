"""Float modules: which ones a quantised layer can replace, and what their weights are."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

import onedpy as od
from onedpy.functional.frameworks import PYTORCH
from onedpy.torch.state import KEYS, PACKED, SIGNPOST
from onedpy.torch.stored import FLOATS, Format, expect

TABLES = ("_parameters", "_buffers", "_modules")
WEIGHT_HOOKS = (prune.BasePruningMethod, WeightNorm, SpectralNorm)
"""PyTorch's hooks that compute a layer's weight before each call."""
WEIGHT_PARTS = {
    "parametrizations",
    *(n + part for n in ("weight", "bias") for part in ("", "_orig", "_mask", "_g", "_v", "_u")),
}
"""The weight and the bias, and what those hooks and parametrisations make them from."""
HARMLESS_OVERRIDES = {"forward", "reset_parameters", "extra_repr"}
TOLERANCE_EPS = 4
"""How far a probed module's result may be from the expected one, in its type's epsilons."""


def class_of(module: nn.Module) -> type[nn.Module]:
    """A module's own class, which a parametrisation or an overlay hides under a generated one."""
    kind = parametrize.type_before_parametrizations(module)
    return vars(kind).get("_plain_class", kind)  # type: ignore[no-any-return]


def is_linear(module: object) -> bool:
    """Whether this is a float linear layer."""
    is_quantised = hasattr(type(module), SIGNPOST)
    return (isinstance(module, nn.Linear) and not is_quantised) or is_transposed(type(module))


def is_experts(module: nn.Module) -> bool:
    """Whether this is a float module of fused experts, whose forward is transformers' own."""
    home = getattr(type(module).forward, "__globals__", {}).get("__name__")
    return home == "transformers.integrations.moe" and hasattr(module, "has_gate")


def joined(experts: Any, parts: list[Tensor]) -> Tensor:
    """The gate's and the up's tensors along dim 1, in turn or interleaved as these experts want."""
    return torch.stack(parts, 1 if experts.is_concatenated else 2).flatten(1, 2)


def is_transposed(kind: type) -> bool:
    """Whether this is transformers' Conv1D, a linear layer whose weight is [K, N]."""
    return _conv1d(kind) is not None


def members(module: nn.Module) -> set[str]:
    """The names of a module's own parameters, buffers and children."""
    return {name for table in TABLES for name in getattr(module, table)}


def shallow_copy(module: nn.Module) -> Any:
    """A copy with the same members, any of which can be replaced without touching the module."""
    copy = object.__new__(class_of(module))
    vars(copy).update(vars(module) | {table: dict(getattr(module, table)) for table in TABLES})
    return copy


def weight_and_bias(linear: Any) -> tuple[Tensor, Tensor | None]:
    """The [N, K] weight and the bias that the layer's next call would use."""
    check_storage(linear)
    with torch.no_grad():
        linear = current(linear)
        weight = linear.weight.detach()
        return weight.T if is_transposed(type(linear)) else weight, linear.bias


@torch.no_grad()
def current(linear: Any) -> Any:
    """The layer with the weight and the bias of its next call.

    A pruned layer's date from its last call, and a state dict may have been loaded since. So its
    hooks are run again, on a copy.
    """
    if parametrize.is_parametrized(linear):
        return linear
    linear = shallow_copy(linear)
    linear.training = False
    for hook in linear._forward_pre_hooks.values():
        if isinstance(hook, WEIGHT_HOOKS):
            hook(linear, ())
    return linear


def checked_format(
    weight: Tensor, bias: Tensor | None, scheme: str, group_size: int | None, is_stack: bool = False
) -> Format:
    """The format for a weight and a bias, or for stacks of them. Raises if they can have none."""
    expect("weight", weight, (None,) * (3 if is_stack else 2), *FLOATS)
    if bias is not None:
        expect("bias", bias, tuple(weight.shape[:-1]), *FLOATS)
    if not weight.is_meta:
        PYTORCH.engine(weight)
        if not all(end.float().isfinite() for end in weight.aminmax()):
            raise od.InvalidArgument("weight must be finite, and within the range of f32")
    format = Format.of(scheme, weight.shape[-1], weight.shape[-2], group_size, weight.dtype)
    return replace(format, experts=len(weight)) if is_stack else format


def check_storage(linear: nn.Module) -> None:
    """Raise if the layer is lazy, sharded, offloaded or freed. A plain meta layer is accepted."""
    for name, tensor in (*linear.named_parameters(), *linear.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise od.InvalidArgument(f"{name} is not initialised yet: run the model once")
        if type(tensor.detach()) is not Tensor or tensor.layout != torch.strided:
            raise od.InvalidArgument(
                f"{name} is a {type(tensor).__name__} in {tensor.layout}, expected a plain dense "
                f"tensor: quantise a model before it is sharded or converted"
            )
        if tensor.is_meta and hasattr(linear, "_hf_hook"):
            raise od.InvalidArgument(f"{name} is offloaded: quantise a model before offloading it")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise od.InvalidArgument(f"{name} has no storage: its values have been freed")


def check_replaceable(module: Any) -> None:
    if not is_linear(module):
        raise od.InvalidArgument(
            f"expected a torch.nn.Linear or transformers' Conv1D, got {type(module).__name__}"
        )
    check_storage(module)
    if reason := why_not_replaceable(module):
        raise od.InvalidArgument(f"the layer cannot be quantised: {reason}")


def why_not_replaceable(linear: Any) -> str | None:
    """Why a quantised layer could not do all that this float layer does, or None if it could."""
    kind = class_of(linear)
    base = _conv1d(kind) or nn.Linear
    extras = members(linear) - WEIGHT_PARTS
    added = {name for cls in kind.mro() if cls not in base.mro() for name in vars(cls)}
    added = {name for name in added if not name.startswith("__") or name == "__call__"}
    if added := added - HARMLESS_OVERRIDES:
        return f"{kind.__name__} adds {', '.join(sorted(added))}"
    if taken := extras & {*KEYS, *PACKED}:
        return f"it holds its own {', '.join(sorted(taken))}"
    if is_patched(linear):
        return "its forward has been replaced"
    hooks = linear._forward_pre_hooks.values()
    if "weight" in vars(linear) and hooks and not any(isinstance(h, WEIGHT_HOOKS) for h in hooks):
        return "a hook may compute its weight"
    if not linear.weight.numel():
        return "it is empty"
    if kind.forward is not base.forward and (extras or not _computes_linear(linear)):  # type: ignore[attr-defined]
        return f"{kind.__name__} computes something else"
    return None


def is_patched(module: nn.Module) -> bool:
    """Whether the instance has a forward of its own, other than accelerate's wrapper."""
    forward = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    return getattr(forward, "__func__", None) is not type(module).forward


def takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == len(("self", "x"))


def probe_device(weight: Tensor) -> torch.device:
    return torch.device("cpu") if weight.is_meta else weight.device


def _conv1d(kind: type) -> type | None:
    for base in kind.__mro__:
        if (base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D"):
            return base
    return None


def _computes_linear(linear: Any) -> bool:
    """Whether a subclass's forward equals `F.linear`, on random weights and tiny to huge inputs."""
    weight, device = linear.weight, probe_device(linear.weight)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    for dtype in {torch.float32, weight.dtype}:
        probe, limits = shallow_copy(linear), torch.finfo(dtype)
        # Overlapping rows make a matrix of any size from few random numbers.
        matrix = random(sum(weight.shape)).as_strided(weight.shape, (1, 1)).contiguous()
        plain = matrix.T if is_transposed(type(linear)) else matrix
        bias = None if linear.bias is None else random(len(plain))
        vars(probe).update(weight=matrix, bias=bias)
        sizes = torch.tensor([2**-8, 1, 8, limits.max**0.25], dtype=dtype, device=device)
        x = random(2, len(sizes), plain.shape[1]) * sizes[:, None]
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                got, expected = type(probe).forward(probe, x), nn.functional.linear(x, plain, bias)
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                return False
        except Exception:  # A forward that needs more than its input cannot be replaced.
            return False
        error, size = (t.double().norm(dim=(0, 2)) for t in (got - expected, expected))
        if not (error <= TOLERANCE_EPS * max(limits.eps, 1e-5) * size).all():
            return False
    return takes_one_input(linear)
