"""Putting one module in another's place, with all that was attached to the old one."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import Tensor, nn

import onedpy as od
from onedpy.torch import adapters, floats, overlays, state
from onedpy.torch.layer import holds_layers
from onedpy.torch.linear import QuantizedLinear
from onedpy.torch.pretrained import adapt_saving, is_pretrained, ties_of_parameters

MODULE_STATE = vars(nn.Module()).keys() - {*floats.TABLES, "_non_persistent_buffers_set"}
"""The attributes that hold a module's hooks and its mode."""
LAYER_STATE = {
    *floats.WEIGHT_PARTS,
    *state.PACKED,
    state.SIGNPOST,
    "scheme",
    "group_size",
    "_key",
    "_accumulation",
    "_shape",
    "_float_type",
    "_was_frozen",
}
"""The attributes that a float or a quantised layer does not pass to its replacement."""
SHARDED = {"FSDPModule", "FullyShardedDataParallel"}


@contextmanager
def errors_prefixed(name: str) -> Iterator[None]:
    """Prefix the message of an InvalidArgument with the module's name."""
    try:
        yield
    except od.InvalidArgument as error:
        raise od.InvalidArgument(f"{name or 'the model'}: {error}") from error.__cause__


def check_model(model: object, alternative: str) -> None:
    if not isinstance(model, nn.Module) or floats.is_linear(model) or floats.is_experts(model):
        raise od.InvalidArgument(
            f"model must be a module that holds layers, not a {type(model).__name__}; {alternative}"
        )


def check_unmanaged(model: nn.Module, name: str) -> None:
    """Raises if FSDP or accelerate's offloading will put a layer's old tensors back."""
    parts = name.split(".")
    owners = [model.get_submodule(".".join(parts[:i])) for i in range(len(parts) + 1)]
    if any(base.__name__ in SHARDED for owner in owners for base in type(owner).__mro__):
        raise od.InvalidArgument("it is sharded by FSDP: swap layers before sharding a model")
    tensors = (*owners[-1].parameters(), *owners[-1].buffers())
    if any(t.is_meta for t in tensors) and any(hasattr(owner, "_hf_hook") for owner in owners):
        raise od.InvalidArgument("it is offloaded: swap layers before offloading a model")


def blank(kind: type[nn.Module]) -> Any:
    """An instance whose constructor has not run, for `replace` to fill."""
    module = object.__new__(kind)
    nn.Module.__init__(module)
    return module


def float_layer(layer: QuantizedLinear, weight: Tensor) -> nn.Module:
    """A float layer with this weight, of the class that the quantised layer replaced."""
    linear = blank(layer._float_class)
    linear.weight = nn.Parameter(weight)
    bias = None if layer.bias is None else nn.Parameter(layer.bias.to(weight, copy=True).detach())
    linear.register_parameter("bias", bias)
    if floats.is_transposed(layer._float_class):
        linear.nx, linear.nf = weight.shape
    return linear.requires_grad_(not layer._was_frozen)  # type: ignore[no-any-return]


def replace(
    model: nn.Module, names: list[str], new: nn.Module, private: Collection[str] = ()
) -> None:
    """Put `new` under each of a module's names, and have it `inherit` from that module."""
    inherit(new, model.get_submodule(names[0]), {"_float_class", *private})
    for name in names:
        model.set_submodule(name, new)


def adapt_owners(model: nn.Module) -> None:
    """Adjust the modules that now hold quantised layers, and restore those that no longer do."""
    overlays.update(model)
    adapters.notice_peft()
    for module in model.modules():
        adapters.keep_merged(module)
        # An encoder passes nested tensors to all of its layers if the first is a float one.
        if isinstance(module, nn.TransformerEncoder):
            _override(module, "use_nested_tensor", False)
        if is_pretrained(module):
            # save_pretrained would rename, split and merge tensors by rules made for float weights.
            _override(module, "_weight_conversions", [])
            # tie_weights raises for a name that is no longer a parameter's.
            ties = ties_of_parameters(module, float_value(module, "_tied_weights_keys"))
            _override(module, "_tied_weights_keys", ties)
            adapt_saving(module, is_quantised=holds_layers(module))


def float_value(module: nn.Module, name: str) -> Any:
    """An attribute as it was before `adapt_owners` changed it."""
    return vars(module).get(f"_float_{name}", getattr(module, name, None))


def _override(module: nn.Module, name: str, value: object) -> None:
    """Set an attribute for as long as the module holds a quantised layer."""
    attributes, saved = vars(module), f"_float_{name}"
    if holds_layers(module):
        attributes[saved], attributes[name] = float_value(module, name), value
    elif saved in attributes:
        attributes[name] = attributes.pop(saved)


def inherit(new: nn.Module, old: nn.Module, private: Collection[str] = ()) -> None:
    """Give `new` the hooks of `old`, and its other attributes except the `private` ones."""
    attributes = {name: value for name, value in vars(old).items() if name not in private}
    for name in ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"):
        attributes.pop(name, None)  # These are bound to the old module.
    # The dicts of hooks are shared, not copied, so that their handles can still remove them.
    vars(new).update(attributes | vars(new) | {name: attributes[name] for name in MODULE_STATE})
    for table in floats.TABLES:
        ours = getattr(new, table)
        ours.update({n: m for n, m in getattr(old, table).items() if n not in private} | ours)
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set & new._buffers.keys()

    hooks = new._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if isinstance(hook, floats.WEIGHT_HOOKS)]:
        del hooks[key]
    state.hold(new, {})
    for table in ("_state_dict_hooks", "_load_state_dict_pre_hooks"):
        hooks = getattr(new, table)
        for key, hook in list(hooks.items()):
            if type(getattr(hook, "hook", hook)).__name__.startswith("SpectralNorm"):
                del hooks[key]
            elif getattr(hook, "with_module", False):
                hooks[key] = copy.copy(hook)
                hooks[key].module = weakref.ref(new)
    if hasattr(old, "_hf_hook"):
        import_module("accelerate.hooks").add_hook_to_module(new, old._hf_hook)
