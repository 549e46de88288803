"""Running layers on tensors: the checks, and the way to a call that has been planned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from onedpy.errors import InvalidArgument
from onedpy.functional.guards import TensorCall
from onedpy.torch import chain
from onedpy.torch.packed import Packing
from onedpy.torch.plans import Gate, Layer, LayersPlanner
from onedpy.torch.stored import FLOATS, expect

Weights: TypeAlias = tuple[str, Tensor, Tensor | None]
"""The key that says how a layer's weight is packed, its buffer, and its bias."""

SEPARATOR = "|"
"""No key holds it. Inductor prints an operator's arguments in comments, which a newline ends."""

_planner = lru_cache(chain.MAX_PLANNERS)(LayersPlanner)


def linear(x: Tensor, packed: Tensor, bias: Tensor | None, up: Tensor | None, key: str) -> Tensor:
    """x @ weightᵀ + bias, or silu of that times `up`. `key` says how the weight is packed."""
    if (y := repeat(x, packed, bias, up, key)) is not None:
        return y
    gate = Gate.NONE if up is None else Gate.GIVEN
    inputs = [tensor for tensor in (x, packed, bias, up) if tensor is not None]
    call_key = key, x.shape, bias is None, up is None
    return chain.run(call_key, inputs, lambda: _plan(x, [(key, packed, bias)], up, (), gate))[0]


def repeat(
    x: Tensor, packed: Tensor, bias: Tensor | None, up: Tensor | None, key: str
) -> Tensor | None:
    """`linear`, if it has run on just such tensors before. Otherwise it returns None."""
    tensors = (x, packed) if bias is None else (x, packed, bias)
    call_key = key, x.shape, bias is None, up is None
    results = chain.calls.repeat(call_key, tensors if up is None else (*tensors, up))
    return None if results is None else results[0]


def linears(
    x: Tensor,
    up: Tensor | None,
    packed: Sequence[Tensor],
    biases: Sequence[Tensor],
    routing: Sequence[Tensor],
    keys: str,
    biased: int,
    is_gated: bool,
) -> list[Tensor]:
    """Several layers' results for one input or, if `is_gated`, silu(the first) × the second.

    `keys` has each layer's, and bit i of `biased` says whether layer i has one of `biases`.
    For experts, `routing` has the row at which each one's rows end and,
    unless x is already sorted by expert, the token of each row. With `up`, the input is silu(x) ×
    up, which is computed as the layers quantise it.
    """
    call_key, inputs = _linears_call(x, up, packed, biases, routing, keys, biased, is_gated)
    if (results := chain.calls.repeat(call_key, inputs)) is not None:
        return results
    layers = list(unzipped(keys, packed, biases, biased))
    if routing and (scales := _row_scales(x, layers, routing)):
        call_key, inputs = (*call_key, "with scales"), inputs + scales
    gate = Gate.SECOND_LAYER if is_gated else Gate.NONE if up is None else Gate.INPUT
    return chain.run(call_key, inputs, lambda: _plan(x, layers, up, routing, gate))


def repeat_linears(*arguments: Any) -> list[Tensor] | None:
    """`linears`, if it has run on just such tensors before. Otherwise it returns None."""
    return chain.calls.repeat(*_linears_call(*arguments))


def _linears_call(
    x: Tensor,
    up: Tensor | None,
    packed: Sequence[Tensor],
    biases: Sequence[Tensor],
    routing: Sequence[Tensor],
    *rest: object,
) -> tuple[tuple[object, ...], list[Tensor]]:
    """The call's key, and its inputs in the order of their slots."""
    inputs = [x, *packed, *biases, *routing] if up is None else [x, *packed, *biases, up, *routing]
    return (x.shape, up is None, len(routing), rest), inputs


def unzipped(
    keys: str, packed: Sequence[Tensor], biases: Sequence[Tensor], biased: int
) -> Iterator[Weights]:
    rest = iter(biases)
    for i, (key, buffer) in enumerate(zip(keys.split(SEPARATOR), packed, strict=True)):
        yield key, buffer, next(rest) if biased >> i & 1 else None


def experts_of_rows(rows: int, ends: Tensor) -> Tensor:
    """The expert of each row. The rows past the last end are given the last expert."""
    numbers = torch.arange(rows, dtype=torch.int32, device=ends.device)
    return torch.searchsorted(ends[:-1], numbers, right=True)


def _row_scales(x: Tensor, layers: Sequence[Weights], routing: Sequence[Tensor]) -> list[Tensor]:
    """For each layer whose experts have global scales, that of each row's expert."""
    tables = []
    for key, packed, bias in layers:
        if (packing := Packing.find(key, packed.device)).has_row_scales:
            rows, _ = checked_shape(x, packed, bias, None, routing, packing.format.shape)
            desc, at = packing.sections()["global_scale"]
            tables.append(packed[at : at + desc.size].view(torch.float32))
    experts = experts_of_rows(rows, routing[0]) if tables else None
    return [table[experts] for table in tables]


def _plan(
    x: Tensor, weights: Sequence[Weights], up: Tensor | None, routing: Sequence[Tensor], gate: Gate
) -> TensorCall:
    layers, shapes = [], []
    if gate is Gate.INPUT:
        expect("up", up, tuple(x.shape), x.dtype)
        up = None
    for key, packed, bias in weights:
        packing = Packing.find(key, packed.device)
        shapes.append(checked_shape(x, packed, bias, up, routing, packing.format.shape))
        packing.check(packed)
        layers.append(Layer(packing, None if bias is None else bias.dtype))
    if gate is Gate.SECOND_LAYER:
        shapes = shapes[:1]
    planner = _planner(tuple(layers), x.dtype, gate, len(routing) > 1)
    sizes = [x.shape[:-1].numel(), torch.Size(shapes[0][:-1]).numel()]
    return planner.call(sizes, [(shape, x.dtype) for shape in shapes], x.device)


def checked_shape(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    up: Tensor | None,
    routing: Sequence[Tensor],
    shape: tuple[int, ...],
) -> tuple[int, ...]:
    """The result's shape. Raises unless the operands suit a weight of [N, K] or [experts, N, K]."""
    *stack, n, k = shape
    ends, src_rows = (*routing, None, None)[:2]
    if stack or ends is not None:
        expect("ends", ends, tuple(stack), torch.int32)
        expect("the input", x, (None, k), *FLOATS)
    if src_rows is not None:
        expect("src_rows", src_rows, (None,), torch.int32)
    if x.ndim == 0 or x.shape[-1] != k or not x.is_floating_point() or x.element_size() < 2:
        raise InvalidArgument(
            f"the input is {x.dtype} of shape {tuple(x.shape)}, "
            f"expected floats of 16 bits or more with {k} features"
        )
    result = *(x.shape[:-1] if src_rows is None else src_rows.shape), n
    if up is not None and (up.shape != result or up.dtype != x.dtype):
        raise InvalidArgument(
            f"up is {up.dtype} of shape {tuple(up.shape)}, expected {x.dtype} of shape {result}"
        )
    if bias is not None and (bias.shape != (*stack, n) or not bias.is_floating_point()):
        raise InvalidArgument(
            f"bias is {bias.dtype} of shape {tuple(bias.shape)}, "
            f"expected floats of shape {(*stack, n)}"
        )
    operands = {"the input": x, "bias": bias, "up": up, "ends": ends, "src_rows": src_rows}
    for name, tensor in operands.items():
        if tensor is not None and tensor.device != packed.device:
            raise InvalidArgument(f"{name} is on {tensor.device}, the layer on {packed.device}")
    return result
