"""`onedpy.attention` as transformers' `attn_implementation="onedpy"`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from onedpy.errors import InvalidArgument
from onedpy.functional import attention
from onedpy.functional.masks import additive
from onedpy.torch.ops import no_gradient
from onedpy.transformers.masks import Keywords, Pattern, make_mask

NAME = "onedpy"
REFUSED = {
    "dropout": "dropout, which model.eval() turns off",
    "output_attentions": "output_attentions, since it never stores the weights",
    "head_mask": "a head mask",
    "sinks": "sinks that differ from query to query",
    "block_indices": "block-sparse attention",
}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Pattern | Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The result as [B, Sq, H, Dv], and no weights. The key's and value's heads stay grouped."""
    for name, what in REFUSED.items():
        if isinstance(given := options.get(name), Tensor) or given:
            raise InvalidArgument(f'onedpy\'s attention cannot honour {what}: use "eager" for that')
    keywords = _visibility(module, attention_mask, query, key, options)
    masks: list[Any] = [additive(keywords.pop("mask", None)), position_bias]
    if keywords.get("causal") and options.get("cu_seq_lens_q") is not None:
        masks.append(_within_sequences(options["cu_seq_lens_q"], query, key))
    masks = [mask for mask in masks if mask is not None]
    mask = sum(masks[1:], masks[0]) if masks else None
    if query.shape[0] != key.shape[0]:  # Learned queries are the same for the whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)

    keywords |= {"scale": scaling, "softcap": softcap, "dtype": value.dtype}
    run = _Inference.apply if torch.is_grad_enabled() else _attention
    return run(query, key, value, mask, s_aux, keywords).transpose(1, 2).contiguous(), None


def _visibility(
    module: nn.Module, mask: Pattern | Tensor | None, query: Tensor, key: Tensor, options: Keywords
) -> Keywords:
    """The keywords that say which keys each query sees."""
    if isinstance(mask, Pattern):
        if mask.shape == (key.shape[0], 1, query.shape[2], key.shape[2]):
            return dict(mask.keywords)
        mask = mask.tensor()
    if mask is not None:
        return {"mask": mask}
    if (is_causal := options.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", False)
    return {"causal": True, "window": options.get("sliding_window")} if is_causal else {}


def _within_sequences(starts: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The mask that keeps apart the sequences that are packed into one row."""
    if query.shape[0] != 1 or query.shape[2] != key.shape[2]:
        raise InvalidArgument(
            "onedpy's attention takes cu_seq_lens_q only for a single row with no cached keys"
        )
    tokens = torch.arange(query.shape[2], device=query.device)
    sequences = torch.bucketize(tokens, starts.to(query.device), right=True)
    return additive(sequences[:, None] == sequences)  # type: ignore[no-any-return]


def _attention(query: Any, key: Any, value: Any, mask: Any, sinks: Any, keywords: Keywords) -> Any:
    return attention(query, key, value, mask, sinks=sinks, **keywords)


class _Inference(torch.autograd.Function):
    """Lets a model run outside `torch.no_grad()`, and raises only if a backward pass comes."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in arguments[:-1]]
        return _attention(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shapes = (None if shape is None else no_gradient(grad, shape) for shape in ctx.shapes)
        return *shapes, None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
