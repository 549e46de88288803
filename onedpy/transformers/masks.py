"""The mask function of `attn_implementation="onedpy"`.

A mask in memory has an element for each query and key, and keeps attention from its fastest
kernels. So where attention's own arguments say the same, the model gets a `Pattern` of those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from onedpy.functional.masks import additive

Keywords: TypeAlias = dict[str, Any]

_INTERSECTION = masking_utils.and_masks().__code__
_OPERATORS = "getitem neg add radd sub rsub mul rmul truediv eq ne lt le gt ge"


class Pattern:
    """Which keys each query sees, as the keywords of `onedpy.attention`.

    Most models only hand their mask on. For one that computes with it, a Pattern stands for the
    tensor that eager attention gets, which is built when it is first used.
    """

    ndim = 4

    def __init__(self, keywords: Keywords, description: Keywords) -> None:
        self.keywords, self._description = keywords, description
        self._tensor: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        sizes = self._description
        return torch.Size([sizes["batch_size"], 1, sizes["q_length"], sizes["kv_length"]])

    def tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor = masking_utils.eager_mask(**self._description)
        return self._tensor

    def contiguous(self) -> Pattern:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Pattern, Pattern.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_the_tensor(apply: Callable[..., Any]) -> Callable[..., Any]:
    return lambda pattern, *others: apply(pattern.tensor(), *others)


for _name in _OPERATORS.split():
    setattr(Pattern, f"__{_name}__", _on_the_tensor(getattr(Tensor, f"__{_name}__")))


def make_mask(**description: Any) -> Pattern | Tensor | None:
    """What transformers' `eager_mask` gives for the same arguments, or a Pattern that means it."""
    if isinstance(made := description.get("attention_mask"), Pattern):
        return made  # generate() makes a static cache's mask beforehand.
    function = description.get("mask_function", masking_utils.causal_mask_function)
    keywords = None
    if function is masking_utils.bidirectional_mask_function:
        keywords = _padding(_present(description))
        if not keywords and description.get("allow_is_bidirectional_skip"):
            return None
    elif function is masking_utils.causal_mask_function:
        keywords = _causal(description, None)
    elif _is_sliding(function, description):
        keywords = _causal(description, description["local_size"])
    if keywords is None:
        return masking_utils.eager_mask(**description)  # type: ignore[no-any-return]
    # A static cache's offset is a tensor that its first layer then changes, so it is copied.
    copied = {"q_offset": description.get("q_offset", 0) + 0, "allow_is_bidirectional_skip": False}
    return Pattern(keywords, description | copied)


def _is_sliding(function: Callable[..., Any], description: Keywords) -> bool:
    """Whether a mask is a causal window and no more. torch.compile cannot look into a closure."""
    window, config = description.get("local_size"), description.get("config")
    if (
        window is None
        or getattr(function, "__code__", None) is not _INTERSECTION
        or window != getattr(config, "sliding_window", None)
        or window == getattr(config, "attention_chunk_size", None)
    ):
        return False
    # An overlay withdraws this permission. So does a static cache, for a single query.
    if description.get("allow_is_causal_skip"):
        return True
    is_other = description.get("use_vmap") or "allow_is_bidirectional_skip" in description
    return not is_other and description["q_length"] == 1 and description["kv_length"] <= window


def _causal(description: Keywords, window: int | None) -> Keywords | None:
    """A static cache has room beyond its length, which may be a tensor that is never read here."""
    queries, keys = description["q_length"], description["kv_length"]
    length = description.get("q_offset", 0) + (queries - description.get("kv_offset", 0))
    keywords: Keywords = {"causal": True, "window": window}
    batch = (description["batch_size"],)
    if isinstance(length, Tensor):
        keywords["key_lengths"] = length.to(torch.int32).expand(batch).contiguous()
    elif length > keys:
        return None
    elif length < keys:
        device = description.get("device")
        keywords["key_lengths"] = torch.full(batch, length, dtype=torch.int32, device=device)

    present = _present(description)
    if present is None or (not is_tracing(present) and present[:, :length].all()):
        return keywords
    if not isinstance(length, Tensor) and length == queries:
        return keywords | {"causal": "top_left"} | _padding(present)
    return keywords | {"mask": additive(present)[:, None, None]}


def _present(description: Keywords) -> Tensor | None:
    """[B, keys] of booleans, which are false for padding."""
    keys, first = description["kv_length"], description.get("kv_offset", 0)
    present = masking_utils.prepare_padding_mask(description.get("attention_mask"), keys, first)
    return None if present is None else present[:, first : first + keys].bool()


def _padding(present: Tensor | None) -> Keywords:
    """Lengths stand for padding on the right. Only the values tell, and a tracer has none."""
    if present is None:
        return {}
    if not is_tracing(present):
        if present.all():
            return {}
        if (present[:, :-1] >= present[:, 1:]).all():
            return {"key_lengths": present.sum(1, dtype=torch.int32)}
    return {"mask": additive(present)[:, None, None]}
