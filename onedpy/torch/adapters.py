"""peft's adapters that change or replace a weight, where most add to a layer's output.

They need the float parameter. peft skips one that it cannot find, and the model runs without it.
"""

from __future__ import annotations

import re
import weakref
from typing import Any, NoReturn

from torch import nn

import onedpy as od
from onedpy.torch.state import is_marker

_COPY = re.compile(r"\.(?:modules_to_save|ln_tuning_layers)\.([^.]+)")
"""The part of a name that marks an adapter's own copy of a module. The group is the adapter."""


def wrapped(model: nn.Module) -> dict[str, str]:
    """Why each module whose weight has such an adapter must stay in float, by its name."""
    return {
        f"{name}.base_layer": "an adapter changes its weight"
        for name, module in model.named_modules()
        if hasattr(module, "adapter_layer_names") and hasattr(module, "parameter_name")
    }


class Refusing(nn.Module):
    """The base of the quantised modules, which refuse such an adapter's state dict."""

    # The parameters that the float module has, and this one lacks.
    _float_weights: tuple[str, ...] = ("weight",)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        own = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        has_floats = any(key in own and not is_marker(own[key]) for key in self._float_weights)
        has_lora = any("lora_" in key and not hasattr(self, key.split(".")[0]) for key in own)
        if has_lora or (has_floats and _COPY.search(prefix)):
            _refuse(prefix.rstrip(".") or "layer")
        super()._load_from_state_dict(state_dict, prefix, *rest)


class CheckedLoad:
    """transformers' `load_adapter`, which bypasses `load_state_dict`, with the same refusal."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # A cycle would keep a deleted model's memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedLoad, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        before = set(getattr(model, "peft_config", ()))
        try:
            return type(model).load_adapter(model, *args, **kwargs)
        finally:  # A load that fails on a quantised layer leaves half of the adapter behind.
            for adapter in set(getattr(model, "peft_config", ())) - before:
                if name := _changed_by(model, adapter):
                    model.delete_adapter(adapter)
                    _refuse(name)


def _changed_by(model: Any, adapter: str) -> str | None:
    """The name of a quantised module whose weight the adapter would change or replace."""
    targets = tuple(
        f".{key}" for key in getattr(model.peft_config[adapter], "target_parameters", None) or ()
    )
    for name, module in model.named_modules():
        if isinstance(module, Refusing) and (
            adapter in _COPY.findall(name)
            or any(f".{name}.{key}".endswith(targets) for key in module._float_weights)
        ):
            return str(name)
    return None


def _refuse(name: str) -> NoReturn:
    raise od.InvalidArgument(
        f"an adapter cannot change the quantised {_COPY.sub('', name)}: "
        "add it first, or leave that out by a filter"
    )
