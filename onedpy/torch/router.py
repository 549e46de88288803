"""A mixture's router, with its softmax, top-k and normalisation in one kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onedpy.torch import floats, routing

PROBE_TOKENS = 32
PROBE_TOLERANCE = 1e-4
PROBED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
SETTINGS = (bool, int, float, str, type(None))


class Formula(NamedTuple):
    """What a router was seen to compute: its logits, and the weights and indices of the top k."""

    softmax: str
    """As `top_k_pd` takes it."""
    is_f32: bool
    """Whether the weights are f32 whatever the type of the logits."""
    has_bias: bool
    settings: tuple[tuple[str, object], ...]
    """The attributes that it had. With any others it may compute something else."""

    def forward(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """A router's `forward`, which leaves to `plain` whatever has not been probed."""
        softmax, is_f32, has_bias, settings = self

        def forward(router: Any, *args: Any, **kwargs: Any) -> Any:
            parameters = router.weight, getattr(router, "bias", None)
            is_usual = len(args) == 1 and not kwargs and (parameters[1] is not None) == has_bias
            if not (is_usual and _are_plain(args[0], *parameters) and _has(router, settings)):
                return plain(router, *args, **kwargs)
            logits = routing.router_logits(args[0], *parameters)
            dtype = torch.float32 if is_f32 else logits.dtype
            weights, indices = routing.top_k(logits, router.top_k, softmax, dtype)
            return logits, weights, indices

        return forward


def formula_of(router: Any) -> Formula | None:
    """The formula that a module follows when it is run on random weights, if there is one."""
    weight, k = router._parameters.get("weight"), getattr(router, "top_k", None)
    is_candidate = weight is not None and weight.ndim == 2 and isinstance(k, int)
    if not is_candidate or not floats.members(router) <= {"weight", "bias"}:
        return None
    kind, has_bias = floats.class_of(router), router._parameters.get("bias") is not None
    names = {*vars(router), *dir(kind)} - {*dir(nn.Module()), "weight", "bias"}
    values = {name: getattr(router, name) for name in sorted(names) if not name.startswith("__")}
    settings = {name: v for name, v in values.items() if not inspect.ismethod(v)}
    if not all(isinstance(value, SETTINGS) for value in settings.values()):
        return None
    settings["training"] = False
    try:
        runs = [_run(router, dtype) for dtype in PROBED_TYPES]
        for softmax, is_f32 in product(("top", "all"), (False, True)):
            formula = Formula(softmax, is_f32, has_bias, tuple(settings.items()))
            if all(_follows(formula, k, *run) for run in runs):  # type: ignore[arg-type]
                return formula
    except Exception:  # It takes other arguments, gives other results, or has side effects.
        return None
    return None


def _are_plain(x: Any, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the operands are as in the probe, and need no gradient."""
    if not isinstance(x, Tensor) or x.ndim != 2 or x.dtype not in PROBED_TYPES:
        return False
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        is_alike = tensor.dtype == x.dtype and tensor.device == x.device
        if not is_alike or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
    return not (torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active())


def _has(router: Any, settings: tuple[tuple[str, object], ...]) -> bool:
    for name, value in settings:  # noqa: SIM110  (A generator would cost a microsecond.)
        if getattr(router, name, None) != value:
            return False
    return True


@torch.no_grad()
def _run(router: Any, dtype: torch.dtype) -> tuple[Tensor, Any]:
    """The logits that a plain linear layer gives, and the router's results."""
    generator, probe = torch.Generator().manual_seed(0), floats.shallow_copy(router)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    experts, features = router.weight.shape
    probe.training = False
    probe._parameters["weight"] = (random(experts, features) / features**0.5).to(dtype)
    if router._parameters.get("bias") is not None:
        probe._parameters["bias"] = random(experts).to(dtype)
    # The larger tokens would show a cap on the logits.
    sizes = torch.logspace(-1, 2, PROBE_TOKENS, device="cpu", dtype=torch.float32)
    x = (random(PROBE_TOKENS, features) * sizes[:, None]).to(dtype)
    before = dict(vars(probe))
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):
        logits = nn.functional.linear(x, probe.weight, probe._parameters.get("bias"))
        results = type(probe).forward(probe, x)
    if vars(probe) != before or floats.members(probe) != floats.members(router):
        raise ValueError("the router keeps something of its call")
    return logits, results


def _follows(formula: Formula, k: int, logits: Tensor, results: Any) -> bool:
    """Among equal weights any order will do, so the indices are judged by their weights."""
    own_logits, weights, indices = results
    top = logits.float().topk(k).values
    among = top if formula.softmax == "top" else logits.float()
    total = among.logsumexp(-1, keepdim=True)
    expected, chosen = (top - total).exp(), (logits.float().gather(1, indices) - total).exp()
    tiny = torch.finfo(weights.dtype).tiny
    tolerance = max(PROBE_TOLERANCE, 2 * torch.finfo(weights.dtype).eps)
    return (
        type(results) is tuple
        and own_logits.dtype == logits.dtype
        and own_logits.equal(logits)
        and weights.dtype == (torch.float32 if formula.is_f32 else logits.dtype)
        and (indices.dtype, indices.shape, weights.shape) == (torch.int64, top.shape, top.shape)
        and all(t.float().allclose(expected, tolerance, tiny) for t in (weights, chosen))
    )
