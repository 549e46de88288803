"""`attention` and `rotary` in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import group_sizes, parameters, present
from onedpy.functional.masks import INTEGER_MASK, additive, narrow_lengths
from onedpy.functional.requests import (
    Groups,
    Tensors,
    attr_of,
    declared,
    dst_of,
    float_type,
    like_src,
    order_of,
    require_no_batch,
    with_rank,
)
from onedpy.primitives.attention import PLACES, AttentionOperation, AttentionOptions
from onedpy.primitives.checks import flag
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.rotary import RotaryOperation


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    window: int | None = None,
    softcap: float | None = None,
    key_lengths: Any = None,
    sinks: Any = None,
    scales: Mapping[str, Any] | None = None,
    zero_points: Mapping[str, Any] | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute softmax(scale × query @ keyᵀ + mask) @ value, without storing the scores.

    The result is [B, H, Sq, Dv], in the query's memory order: a model that keeps [B, S, H, D] swaps
    two axes on the way in and out, and copies nothing. A query that sees no key gives zeros.

    Args:
        query: [B, H, Sq, D], an array or a Memory as for `matmul`. B, or B and H, may be left out.
        key: [B, Hkv, Sk, D]. Query head h uses head h // (H / Hkv).
        value: [B, Hkv, Sk, Dv].
        mask: It broadcasts against [B, H, Sq, Sk]. Floats are added, and booleans keep the keys
            where they are true. `causal`, `window` and `key_lengths` are faster than a mask.
        scale: The factor of the scores. By default it is 1 / √D.
        causal: Hide the keys after a query's own. With True or "bottom_right", the last query's own
            is the last key, as a cache needs. With "top_left", which is PyTorch's `is_causal`, the
            first query's is the first, as a batch that is padded on the right needs.
        window: Keep only so many keys, up to a query's own. It implies `causal`.
        softcap: Replace each scaled score s by softcap × tanh(s / softcap), before the mask.
        key_lengths: [B] of int32 or int64: each batch's number of keys. It stays on the device.
            What lies past it may hold anything, NaN too.
        sinks: [H]: for each head, the score of one more key whose value is 0.
        scales, zero_points, groups: As for `matmul`, keyed by "query", "key", "value" and "dst".
        dtype: The result's type. By default it is the query's float type of 16 bits or more, or
            else f32.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> query, key = np.zeros((1, 1, 2, 8), "f4"), np.zeros((1, 1, 4, 8), "f4")
    >>> value = np.int8([2, 4, 6, 8]).reshape(1, 1, 4, 1)
    >>> od.attention(query, key, value, causal=True).ravel().tolist()
    [4.0, 5.0]
    >>> od.attention(query, key, value, key_lengths=[2], scales={"value": 0.5}).ravel().tolist()
    [1.5, 1.5]
    """
    given = {} if out is None else {"dst": out}
    given |= {"query": query, "key": key, "value": value}
    if mask is not None:
        given["mask"] = additive(mask)
    if key_lengths is not None:
        given["key_lengths"] = narrow_lengths(key_lengths)
    if sinks is not None:
        given["sinks"] = sinks
    if scales is not None or zero_points is not None:
        given |= parameters(scales, zero_points)
    sizes = () if groups is None else group_sizes(groups)
    return call(AttentionRequest(dtype, scale, causal, window, softcap, sizes), given)[0]


def rotary(
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any = None,
    *,
    interleaved: bool = False,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Apply rotary embedding, which turns pairs (a, b) of each row into (ac − bs, bc + as).

    The result has x's memory order.

    Args:
        x: [..., D], such as queries or keys [B, H, S, D]: an array or a Memory, as for `matmul`.
        cos, sin: [..., pairs], with at most D / 2 pairs. Elements after the last pair are left as
            they are. The rows broadcast against x's, as [S, pairs] does. transformers' [B, S, D]
            has each column twice, so pass `cos[:, None, :, : D // 2]`.
        positions: int32 or int64, which broadcasts against x's rows, as [S] and [B, 1, S] do. It
            picks rows of tables that are then [P, pairs]. A position that is not from 0 to P − 1
            turns its pairs into zeros.
        interleaved: Pair neighbours, as GPT-J does. By default element i goes with i + pairs, as in
            transformers' Llama.
        dtype: The result's type. By default it is x's float type of 16 bits or more, or else f32.
        out: An array or a Memory to write the result to, and to return. It may be x.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> cos, sin = np.float32([[1], [0]]), np.float32([[0], [1]])  # no turn, and a quarter
    >>> od.rotary(np.float32([[1, 2], [1, 2]]), cos, sin, positions=[1, 0]).tolist()
    [[-2.0, 1.0], [1.0, 2.0]]
    """
    given = present(dst=out) | {"src": x, "cos": cos, "sin": sin} | present(positions=positions)
    return call(RotaryRequest(dtype, interleaved), given)[0]


@declared
class AttentionRequest(NamedTuple):
    dtype: Any
    scale: float | None
    causal: bool | str
    window: int | None
    softcap: float | None
    groups: Groups

    def results(self, given: Tensors) -> Tensors:
        query, key, value = (given[name] for name in ("query", "key", "value"))
        if not 2 <= len(query.shape) == len(key.shape) == len(value.shape) <= 4:
            raise InvalidArgument(
                f"query {query.shape}, key {key.shape} and value {value.shape} must all be "
                f"(B, H, S, D), (H, S, D) or (S, D)"
            )
        shape = *query.shape[:-1], value.shape[-1]
        return dst_of(given, shape, self.dtype, float_type(query.dtype), order_of(query))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        descs = {n: desc if n in PLACES else with_rank(n, desc, 4) for n, desc in descs.items()}
        if "mask" in descs and descs["mask"].dtype.is_integer:
            raise InvalidArgument(INTEGER_MASK)
        options = AttentionOptions.of(self.scale, self.causal, self.window, self.softcap)
        return AttentionOperation(attr_of(descs, self.groups), options, **descs), descs


@declared
class RotaryRequest(NamedTuple):
    dtype: Any
    interleaved: bool

    def results(self, given: Tensors) -> Tensors:
        return like_src(given, self.dtype)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        rows = max(descs["src"].rank - 1, 1)
        if "positions" in descs:
            require_no_batch("positions", descs["positions"].dims, rows)
            descs = {**descs, "positions": with_rank("positions", descs["positions"], rows)}
        else:
            require_no_batch("cos", descs["cos"].dims[:-1], rows)
        return RotaryOperation(None, flag("interleaved", self.interleaved), **descs), descs
