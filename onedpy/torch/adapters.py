"""Makes peft treat a quantised layer as the float one that it replaced, or refuse the adapter.

Left alone, peft skips a float parameter that it cannot find, takes a transposed layer for an
nn.Linear, and leaves half of an adapter behind when it fails. It has no hooks for other libraries'
layers, so two of its methods are wrapped. Both are unchanged for float layers.
"""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

import onedpy as od
from onedpy.torch import weight
from onedpy.torch.experts import QuantizedExperts
from onedpy.torch.floats import is_transposed
from onedpy.torch.layer import PackedLayer, holds_layers
from onedpy.torch.linear import QuantizedLinear
from onedpy.torch.pretrained import is_pretrained

_COPY = re.compile(r"\.(?:modules_to_save|ln_tuning_layers)\.([^.]+)")
"""The part of a name that marks an adapter's own copy of a module. The group is the adapter."""
_WRAPPING = re.compile(r"\.(?:base_layer|original_module)\b")


def wrapped(model: nn.Module) -> dict[str, str]:
    """Why each module whose weight an adapter changes must stay in float, by its name."""
    return {
        f"{name}.base_layer": "an adapter changes its weight"
        for name, module in model.named_modules()
        if is_wrapper(module) and hasattr(module, "parameter_name")
    }


def keep_merged(module: Any) -> None:
    """Have a wrapper refuse to unmerge for as long as its layer is quantised."""
    if is_wrapper(module) and vars(module).get("merged_adapters"):
        kind = _Merged if isinstance(module.get_base_layer(), weight.Holder) else list
        module.merged_adapters = kind(module.merged_adapters)


class _Merged(list[str]):
    """peft pops an adapter before it writes the weight, so a refused write would apply it twice."""

    def pop(self, *_: Any) -> str:
        weight.refuse_write()


def is_wrapper(module: nn.Module) -> bool:
    """Whether this is one of peft's modules, which hold a layer and its adapters."""
    return hasattr(module, "adapter_layer_names")


def _inject(inject: Callable[..., None], tuner: Any, model: nn.Module, adapter_name: str) -> None:
    """Adds an adapter's layers to the model, all of them or none."""
    config = tuner.peft_config[adapter_name]
    # A named initialisation, such as PiSSA or OLoRA, may subtract from the float layers' weights.
    undo = _snapshot(model, with_values=isinstance(getattr(config, "init_lora_weights", 0), str))
    try:
        with ExitStack() as stack:
            for module in list(model.modules()):
                if isinstance(module, QuantizedExperts):
                    stack.enter_context(_keeping_members(module))
                elif isinstance(module, QuantizedLinear) and is_transposed(module._float_class):
                    stack.enter_context(_as_float_class(module))
            try:
                inject()
            except ValueError:  # peft finds no target if all of them are quantised.
                _check(model, adapter_name, config)
                raise
        _check(model, adapter_name, config)
    except Exception:
        undo()
        del tuner.peft_config[adapter_name]
        raise


def _check(model: nn.Module, adapter_name: str, config: Any) -> None:
    targets = tuple(f".{key}" for key in getattr(config, "target_parameters", None) or ())
    for path, module in model.named_modules(remove_duplicate=False):
        name = _WRAPPING.sub("", _COPY.sub("", path))
        for key in getattr(type(module), "_float_weights", ()):
            if f".{name}.{key}".endswith(targets) or adapter_name in _COPY.findall(path):
                raise od.InvalidArgument(
                    f"an adapter cannot change the quantised {name}: add the adapter before "
                    "quantize_(), or keep the layer in float with a filter"
                )


@contextmanager
def _keeping_members(experts: nn.Module) -> Iterator[None]:
    """Unwraps the layers that float experts lack, since an adapter's "gate" means the router."""
    members = dict(experts._modules)
    yield
    experts._modules.update(members)


@contextmanager
def _as_float_class(layer: Any) -> Iterator[None]:
    """Makes a layer an instance of its float class, and not of nn.Linear. It cannot run so."""
    ours, layer.__class__ = type(layer), _stand_in_class(layer._float_class)
    try:
        yield
    finally:
        layer.__class__ = ours


@functools.cache
def _stand_in_class(kind: type) -> type:
    bases = PackedLayer, weight.Holder, kind
    return type(kind.__name__, bases, {"_weight_layer": lambda layer: layer})


def _snapshot(model: nn.Module, *, with_values: bool) -> Callable[[], None]:
    """A function that gives the model back its present members, attributes and configuration."""
    tables: list[Any] = [vars(module) for module in model.modules()]
    tables += [vars(module.config) for module in model.modules() if is_pretrained(module)]
    tables += [v for table in tables for v in table.values() if isinstance(v, dict | set)]
    saved = [(table, copy.copy(table)) for table in tables]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    values = [(each, each.detach().clone()) for each in model.parameters() if with_values]

    def undo() -> None:
        for table, contents in saved:
            table.clear()
            table.update(contents)
        for parameter, requires_grad in flags:
            parameter.requires_grad = requires_grad
        for parameter, value in values:
            parameter.data = value

    return undo


@functools.cache
def _wrap(tuner_class: Any, layer_class: Any) -> None:
    inject, get_weight = tuner_class.inject_adapter, layer_class.weight.fget

    @functools.wraps(inject)
    def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **more: Any) -> None:
        call = functools.partial(inject, tuner, model, adapter_name, *args, **more)
        if holds_layers(model):
            _inject(call, tuner, model, adapter_name)
        else:
            call()

    def float_weight(wrapper: Any) -> Any:
        """peft would give the stored `qweight`, and T5 casts its activations to this type."""
        layer = wrapper.get_base_layer()
        return layer.weight if isinstance(layer, weight.Holder) else get_weight(wrapper)

    tuner_class.inject_adapter, layer_class.weight = inject_adapter, property(float_weight)


def notice_peft() -> None:
    """Wraps peft's methods if it has been imported. Importing it here would take seconds."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    if tuners is not None:
        _wrap(tuners.BaseTuner, tuners.BaseTunerLayer)


def _on_registration(owner: nn.Module, name: str, member: nn.Module) -> None:
    """peft may be imported last. Its tuner takes the model as a member just before it adapts it."""
    if name == "model" and not torch.compiler.is_compiling():
        notice_peft()


nn.modules.module.register_module_module_registration_hook(_on_registration)
