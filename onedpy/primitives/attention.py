"""Scaled dot-product attention, with grouped heads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import checked_desc, flag, integer, one_of, real
from onedpy.primitives.formulas import Scalar
from onedpy.primitives.heads import MAX_HEAD_SIZE, Attention
from onedpy.primitives.operand import Operand
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role, floats, indices
from onedpy.runtime.engine import Engine

MAX_LENGTH = 2**30
"""The limit on queries and keys, so that a sum or a difference of positions fits 32 bits."""
PLACES = {"key_lengths": [0, None, None, None], "sinks": [None, 0, None, None]}
"""Where the one dim of each vector goes among dst's four."""


class AttentionOptions(NamedTuple):
    scale: float | None
    causal: str | None
    window: int | None
    softcap: float | None

    @classmethod
    def of(cls, scale: object, causal: object, window: object, softcap: object) -> AttentionOptions:
        """From the keywords of `attention_pd`."""
        if isinstance(causal, str):
            corner: str | None = one_of("causal", causal, ("bottom_right", "top_left"))
        else:
            corner = "bottom_right" if flag("causal", causal) or window is not None else None
        return cls(
            None if scale is None else real("scale", scale),
            corner,
            None if window is None else min(integer("window", window, 1, 2**63 - 1), MAX_LENGTH),
            None if softcap is None else real("softcap", softcap, least=2.0**-126),
        )


class AttentionOperation(Operation):
    name = "attention"
    table = (
        Argument("query"),
        Argument("key"),
        Argument("value"),
        Argument("dst", Role.OUTPUT, layout_like="query"),
        floats("mask", Role.BROADCAST, is_optional=True),
        floats("sinks", is_optional=True),
        indices("key_lengths", is_optional=True),
    )
    options: AttentionOptions

    def check(self, dims: Dims) -> None:
        shapes = query, key, value, dst = [dims[name] for name in ("query", "key", "value", "dst")]

        def given() -> str:  # Formatting a size pins a trace to it, so only an error may.
            return f"query {query}, key {key}, value {value} and dst {dst}"

        if (
            any(len(shape) != 4 for shape in shapes)
            or (key[0], key[3]) != (query[0], query[3])
            or value[:3] != key[:3]
            or dst != (*query[:3], value[3])
        ):
            raise InvalidArgument(
                f"{given()} must be (B, H, Sq, D), (B, Hkv, Sk, D), (B, Hkv, Sk, Dv) and "
                f"(B, H, Sq, Dv)"
            )
        heads, shared = query[1], key[1]
        if RUNTIME not in (heads, shared) and (not shared or heads % shared):
            raise InvalidArgument(f"{given()}: the query's heads must be a multiple of the key's")
        if max(key[3], value[3]) > MAX_HEAD_SIZE or key[3] == 0:
            raise InvalidArgument(f"{given()}: a head's size must be from 1 to {MAX_HEAD_SIZE}")
        if max(query[2], key[2]) > MAX_LENGTH:
            raise InvalidArgument(f"{given()}: there may be at most 2**30 queries and keys")
        for name, extent in (("key_lengths", query[0]), ("sinks", heads)):
            if dims.get(name, (extent,)) != (extent,):
                raise InvalidArgument(f"{name} has dims {dims[name]}, expected {(extent,)}")

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        ties = (
            {"query": 0, "key": 0, "value": 0, "dst": 0, "key_lengths": 0},
            {"query": 1, "dst": 1, "sinks": 0},
            {"key": 1, "value": 1},
            {"query": 2, "dst": 2},
            {"key": 2, "value": 2},
            {"query": 3, "key": 3},
            {"value": 3, "dst": 3},
        )
        return ([(name, d) for name, d in tie.items() if name in self.tensors] for tie in ties)

    def span(self, name: str, dims: Dims) -> tuple[int, ...]:
        return (*dims["query"][:3], dims["key"][2]) if name == "mask" else dims["dst"]

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found = super().operand(name, descs)
        return Operand(name, found.desc.take(PLACES[name])) if found and name in PLACES else found

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        return MemoryDesc(self.arguments[name].dims, desc.dtype) if name in PLACES else desc

    def lower(self, descs: Descs) -> Attention:
        scale, causal, window, softcap = self.options
        head_size = max(int(descs["query"].dims[3]), 1)  # It may still be RUNTIME.
        return Attention(
            **self.src_to_dst(descs, src="query"),
            key=self.quantized("key", descs),
            value=self.quantized("value", descs),
            scale=Scalar(1 / math.sqrt(head_size) if scale is None else scale),
            causal=causal,
            window=window,
            softcap=softcap and Scalar(softcap),
            mask=self.operand("mask", descs),
            sinks=self.operand("sinks", descs),
            key_lengths=self.operand("key_lengths", descs),
            attr=self.attr,
        )


def attention_pd(
    engine: Engine,
    query_md: MemoryDesc,
    key_md: MemoryDesc,
    value_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    mask_md: MemoryDesc | None = None,
    window: int | None = None,
    softcap: float | None = None,
    key_lengths: bool = False,
    sinks_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(softmax(scale × query @ keyᵀ + mask) @ value).

    The scores are never stored. A query that sees no key, or only scores of −∞, gives zeros.

    Args:
        engine: The engine to run on.
        query_md: "query", [B, H, Sq, D], in any type and with any strides. D is at most 1024.
        key_md: "key", [B, Hkv, Sk, D]. Query head h uses head h // (H / Hkv).
        value_md: "value", [B, Hkv, Sk, Dv].
        dst_md: "dst", [B, H, Sq, Dv].
        attr: Scales and zero points of "query", "key", "value" and "dst", post-ops, and modes.
        scale: The factor of the scores. By default it is 1 / √D.
        causal: Hide the keys after a query's own. With True or "bottom_right", the last query's
            own is the last key, as a cache needs. With "top_left", the first query's is the first.
        mask_md: "mask", of floats, which broadcasts against [B, H, Sq, Sk] and is added.
        window: Keep only so many keys, up to a query's own. It implies `causal`.
        softcap: Replace each scaled score s by softcap × tanh(s / softcap), before the mask.
        key_lengths: Take "key_lengths", [B] of s32 on the device, as each batch's number of keys,
            clamped to 0 … Sk. What lies past it may hold anything, NaN too.
        sinks_md: "sinks", [H]: for each head, the score of one more key whose value is 0.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, q, kv = od.Engine("cpu"), *(od.MemoryDesc((1, 1, n, 1), "f32") for n in (2, 4))
    >>> pd = od.attention_pd(engine, q, kv, kv, q, causal=True)
    >>> args = {name: od.Memory(pd.desc(name), engine) for name in pd.args}
    >>> _ = args["value"].write(np.reshape([2, 4, 6, 8], kv.dims))
    >>> pd.create().execute(od.Stream(engine), args)
    >>> args["dst"].numpy().ravel().tolist()
    [4.0, 5.0]
    """
    options = AttentionOptions.of(scale, causal, window, softcap)
    descs = {"query": query_md, "key": key_md, "value": value_md, "dst": dst_md}
    batches = checked_desc("query_md", query_md).dims[:1]
    lengths = MemoryDesc(batches, "s32") if flag("key_lengths", key_lengths) else None
    operation = AttentionOperation(
        attr, options, **descs, mask=mask_md, sinks=sinks_md, key_lengths=lengths
    )
    return describe(engine, operation, impl)
