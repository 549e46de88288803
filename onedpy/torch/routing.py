"""The operators around a mixture's matmuls: choosing experts, sorting rows, and adding them up."""

from __future__ import annotations

from functools import lru_cache, partial

import torch
from torch import Tensor

import onedpy as od
from onedpy.functional.guards import TensorCall
from onedpy.torch import chain, ops
from onedpy.torch.chain import MAX_PLANNERS, PrimitivePlanner, Result
from onedpy.torch.packed import engine_on

_library = torch.library.Library("onedpy", "FRAGMENT")  # type: ignore[no-untyped-call]


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. So narrow a matrix is faster on our Hopper kernel, which splits K."""
    inputs = [x, weight] if bias is None else [x, weight, bias]
    planner = _logits_planner(x.device, weight.shape, x.dtype, bias is not None)
    if not planner or x.shape[1] != weight.shape[1]:
        return torch.nn.functional.linear(x, weight, bias)
    call = partial(planner.call, [len(x)], [((len(x), len(weight)), x.dtype)], x.device)
    return chain.run(("logits", x.shape, bias is None), inputs, call)[0]


@lru_cache(MAX_PLANNERS)
def _logits_planner(
    device: torch.device, shape: torch.Size, dtype: torch.dtype, has_bias: bool
) -> PrimitivePlanner | None:
    (n, k), slots = shape, ("src", "weights", *["bias"] * has_bias, "dst")
    descs = _rows(k, dtype), od.MemoryDesc((k, n), dtype, "ba"), _rows(n, dtype)
    bias = od.MemoryDesc((1, n), dtype) if has_bias else None
    try:
        pd = od.matmul_pd(engine_on(device), *descs, bias_md=bias, impl="sm90")
    except od.Unimplemented:
        return None
    pd.resolved.prepare(wait=False)
    return PrimitivePlanner(pd, slots, ("src",))


def _top_k(logits: Tensor, k: int, softmax: str, dtype: torch.dtype) -> list[Tensor]:
    """The weights and the indices of each row's k best experts, as `top_k_pd` gives them."""

    def plan() -> TensorCall:
        planner = _top_k_planner(logits.device, logits.shape[1], logits.dtype, k, softmax, dtype)
        return planner.call([len(logits)], _top_k_results(logits, k, softmax, dtype), logits.device)

    return chain.run(("top_k", logits.shape, k, softmax, dtype), [logits], plan)


def _top_k_results(logits: Tensor, k: int, softmax: str, dtype: torch.dtype) -> list[Result]:
    return [((logits.shape[0], k), t) for t in (dtype, torch.int64)]


@lru_cache(MAX_PLANNERS)
def _top_k_planner(
    device: torch.device, n: int, logits: torch.dtype, k: int, softmax: str, dtype: torch.dtype
) -> PrimitivePlanner:
    descs = _rows(n, logits), _rows(k, dtype), _rows(k, torch.int64)
    pd = od.top_k_pd(engine_on(device), *descs, softmax=softmax)
    return PrimitivePlanner(pd, ("src", "dst", "indices"), ("src",))


def _route(chosen: Tensor, experts: int, first: int) -> list[Tensor]:
    """Each choice's row, each row's token and each expert's end, as `route_pd` gives them."""

    def plan() -> TensorCall:
        planner = _route_planner(chosen.device, chosen.shape[1], chosen.dtype, experts, first)
        return planner.call([len(chosen)], _route_results(chosen, experts, first), chosen.device)

    return chain.run(("route", chosen.shape, experts, first), [chosen], plan)


def _route_results(chosen: Tensor, experts: int, first: int) -> list[Result]:
    return [(shape, torch.int32) for shape in (tuple(chosen.shape), (chosen.numel(),), (experts,))]


@lru_cache(MAX_PLANNERS)
def _route_planner(
    device: torch.device, k: int, dtype: torch.dtype, experts: int, first: int
) -> PrimitivePlanner:
    pd = od.route_pd(engine_on(device), _rows(k, dtype), experts=experts, first=first)
    return PrimitivePlanner(pd, ("src", "dst", "src_rows", "offsets"), ("src",))


def _combine(rows: Tensor, dst_rows: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's weighted sum of its rows."""
    (count, n), (tokens, k) = rows.shape, dst_rows.shape

    def plan() -> TensorCall:
        planner = _combine_planner(rows.device, n, k, rows.dtype, factors.dtype, dtype)
        return planner.call([count, tokens], [((tokens, n), dtype)], rows.device)

    return chain.run(("combine", count, n, k, dtype), [rows, dst_rows, factors], plan)[0]


@lru_cache(MAX_PLANNERS)
def _combine_planner(
    device: torch.device, n: int, k: int, src: torch.dtype, factors: torch.dtype, dst: torch.dtype
) -> PrimitivePlanner:
    descs = _rows(n, src), _rows(k, torch.int32), _rows(n, dst)
    pd = od.gather_pd(engine_on(device), *descs, factors_md=_rows(k, factors))
    return PrimitivePlanner(pd, ("src", "indices", "factors", "dst"), ("src", "indices"))


def _rows(columns: int, dtype: torch.dtype) -> od.MemoryDesc:
    return od.MemoryDesc((od.RUNTIME, columns), dtype)


def _empty(like: Tensor, results: list[Result]) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in results]


for _schema, _function, _fake in (
    (
        "router_logits(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
        _logits,
        torch.nn.functional.linear,
    ),
    (
        "top_k(Tensor logits, int k, str softmax, ScalarType dtype) -> Tensor[]",
        _top_k,
        lambda logits, *rest: _empty(logits, _top_k_results(logits, *rest)),
    ),
    (
        "route(Tensor chosen, int experts, int first) -> Tensor[]",
        _route,
        lambda chosen, *rest: _empty(chosen, _route_results(chosen, *rest)),
    ),
    (
        "combine(Tensor rows, Tensor dst_rows, Tensor factors, ScalarType dtype) -> Tensor",
        _combine,
        lambda rows, picks, _, dtype: rows.new_empty((picks.shape[0], rows.shape[1]), dtype=dtype),
    ),
):
    _name = _library.define(_schema)  # type: ignore[no-untyped-call]
    _library.impl(_name, _function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"onedpy::{_name}", _fake, lib=_library)
ops.refuse_backward("onedpy::combine", _library)

router_logits = torch.ops.onedpy.router_logits.default
top_k = torch.ops.onedpy.top_k.default
route = torch.ops.onedpy.route.default
combine = torch.ops.onedpy.combine.default
