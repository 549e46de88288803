"""What every quantised layer shares: its packed buffer, and that buffer's state and copies."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor, nn

import onedpy as od
from onedpy.torch import state
from onedpy.torch.packed import Packing
from onedpy.torch.stored import FLOATS, Stored, expect, lacking, read_header


def _stored_tensor(name: str) -> property:
    """torch.distributed.checkpoint looks up each key of a state dict as an attribute."""

    def get(layer: PackedLayer) -> Tensor | None:
        return state.linked(layer).get(name)

    return property(get, doc=f"`{name}` as `state_dict()` gives it, or None if there is none.")


class PackedLayer(nn.Module):
    """Holds quantised weights in one buffer, packed for its device, and a float bias.

    Whatever copies, moves, saves or loads the layer goes through the portable stored format.
    """

    packed: Tensor
    input_order: Tensor | None
    bias: Tensor | None

    # The float weight's type, if that is known.
    _float_type: torch.dtype | None = None
    _accumulation = "strict"

    format = _stored_tensor("format")
    qweight = _stored_tensor("qweight")
    scales = _stored_tensor("scales")
    zero_points = _stored_tensor("zero_points")
    global_scale = _stored_tensor("global_scale")
    input_scale = _stored_tensor("input_scale")
    input_zero_point = _stored_tensor("input_zero_point")
    use_onedpy_torch_load_ = property(
        lambda self: self._parameters.get(state.SIGNPOST),
        doc="The placeholder parameter, whose name tells a float model's loader what to use.",
    )

    def __init__(self, stored: Stored, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        if bias is not None:
            expect("bias", bias, stored.format.shape[:-1], *FLOATS)
            bias = bias.detach().to(stored.device, copy=True)
        self.register_buffer("bias", bias)
        self._pack(stored)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _share)

    def extra_repr(self) -> str:
        """The features, the bias and the scheme, for the layer's repr."""
        groups = f", group_size={self.group_size}" if self.group_size else ""
        mode = "" if self._accumulation == "strict" else f", accumulation={self._accumulation!r}"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self.scheme!r}{groups}{mode}"
        )

    def _pack(self, stored: Stored) -> None:
        packing, format = Packing.of(stored, self._accumulation), stored.format
        order = stored.tensors.get("input_order")
        order = None if order is None else order.to(stored.device, copy=True)
        self.register_buffer("packed", packing.pack(stored), persistent=False)
        self.register_buffer(
            "input_order", order, persistent=order is None
        )  # accelerate trips on None
        self.scheme, self.group_size = format.scheme, format.group_size
        self.in_features, self.out_features = format.in_features, format.out_features
        self._shape, self._key = format.shape, packing.key
        state.unlink(self)

    def _overwrite(self, stored: Stored) -> None:
        """Repacks in place, since a captured graph has the buffers' addresses."""
        packed = Packing.of(stored).pack(stored)
        with torch.inference_mode():  # No other mode could write to buffers that were made in it.
            self.packed.copy_(packed)
            if self.input_order is not None:
                self.input_order.copy_(stored.tensors["input_order"])
        state.refresh(self, stored)

    def _unpack(self) -> Stored:
        packing = Packing.find(self._key, self.packed.device)
        order = {} if self.input_order is None else {"input_order": self.input_order}
        return Stored(packing.format, packing.unpack(self.packed) | order)

    def _accumulate(self, mode: str) -> None:
        packing = Packing.find(self._key, self.packed.device).with_accumulation(mode)
        self._accumulation, self._key = mode, packing.key

    def _follow(self, whole: PackedLayer) -> None:
        """Takes the settings of the layer that this one is a part of."""
        self._float_type = whole._float_type
        self._accumulate(whole._accumulation)
        self.train(whole.training)

    def _weight_type(self) -> torch.dtype:
        return self._float_type or (torch.float32 if self.bias is None else self.bias.dtype)

    def _stand_in(self) -> None:
        """Gives the layer a parameter of one element, of its type and on its device.

        A model may ask `next(module.parameters())` for those. The parameter has the name of a key
        in the state dict, where offloading looks for its value.
        """
        zero = self.packed.new_zeros(1, dtype=self._weight_type())
        self._parameters[state.SIGNPOST] = nn.Parameter(zero, requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        sample = fn(self.packed.new_empty(0, dtype=self._weight_type()))
        if sample.device != self.packed.device:
            # As bytes, since `fn` may also convert floats.
            self._pack(self._unpack().map(lambda t: fn(t.view(torch.uint8)).byte().view(t.dtype)))
        if self._float_type or sample.dtype != self._weight_type():
            self._float_type = sample.dtype
        packed, order = self.packed, self.input_order
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.packed.dtype != packed.dtype:  # Module.type() converts integers too.
            self.packed, self.input_order = packed, order
        return self

    def __getstate__(self) -> dict[str, Any]:
        stored = self._unpack()
        # Plain pickle cannot read an fp8 tensor back.
        qweight = stored.tensors["qweight"].view(torch.uint8)
        return super().__getstate__() | {  # type: ignore[no-untyped-call, no-any-return]
            "_buffers": {n: t for n, t in self._buffers.items() if n not in state.PACKED},
            "_stored": {"format": stored.header(), **stored.tensors, "qweight": qweight},
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        tensors = attributes.pop("_stored", None)
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        if tensors is not None:
            format, _ = read_header(tensors.pop("format"))
            _, dtype = format.tensors()["qweight"]
            self._pack(Stored(format, tensors | {"qweight": tensors["qweight"].view(dtype)}))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        tensors = state.linked(self) | state.markers(self._weight_type())
        destination.update({prefix + name: tensor for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest, assign = dict(state_dict), local_metadata.get("assign_to_params_buffers", False)
        given, float_type = state.take(rest, prefix)
        try:
            tensors = state.gather(self, given)
            if missing := lacking(tensors):
                missing_keys += [prefix + name for name in missing]
                if tensors and prefix + "bias" in rest:  # The layer changes all at once.
                    tensors["bias"] = rest.pop(prefix + "bias")
                state.hold(self, tensors)
            else:
                self._load(Stored.read(tensors), assign=assign)
                state.hold(self, {})
                if "bias" in tensors:
                    rest.setdefault(prefix + "bias", tensors["bias"])
        except od.InvalidArgument as error:
            error_msgs.append(f"{prefix.rstrip('.') or 'the layer'}: {error}")
            return
        if assign and float_type:
            self._float_type = float_type
        if state.SIGNPOST in self._parameters:
            if assign:
                self._stand_in()
            rest[prefix + state.SIGNPOST] = self._parameters[state.SIGNPOST]
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, stored: Stored, *, assign: bool) -> None:
        """The group size, the scales' type and the optional tensors are the file's."""
        format = stored.format
        given = format.scheme, *format.shape[::-1]
        expected = self.scheme, *self._shape[::-1]
        if given != expected:
            raise od.InvalidArgument(f"scheme and features are {given}, expected {expected}")
        if assign:
            self._pack(stored)
            return
        stored = stored.map(lambda t: t.to(self.packed.device))
        has_same_order = ("input_order" in stored.tensors) == (self.input_order is not None)
        if has_same_order and Packing.of(stored, self._accumulation).key == self._key:
            self._overwrite(stored)
            return
        self._pack(stored)
        if self._buffers.get("bias") is not None:  # An earlier state dict stays the old layer's.
            self.bias = self.get_buffer("bias").clone()


def holds_layers(module: nn.Module) -> bool:
    """Whether a module is, or holds, a quantised layer."""
    return any(isinstance(layer, PackedLayer) for layer in module.modules())


def set_accumulation(model: nn.Module, mode: str) -> None:
    """Choose how the quantised layers and experts in a model, or one layer, add their products.

    Copies and pickles keep the mode, and state dicts do not hold it.

    Args:
        model: Any module that is or holds a quantised layer.
        mode: "strict", which every layer starts with, or "relaxed", as in `Attr`. "relaxed" makes
            the `fp8_rowwise` scheme's large matmuls faster on Hopper, and less accurate.

    Raises:
        InvalidArgument: The mode is neither of those, or the model has no quantised layer.
    """
    if mode not in ("strict", "relaxed"):
        raise od.InvalidArgument(f"mode must be 'strict' or 'relaxed', not {mode!r}")
    modules = model.modules() if isinstance(model, nn.Module) else ()
    layers = [layer for layer in modules if isinstance(layer, PackedLayer)]
    if not layers:
        raise od.InvalidArgument(f"this {type(model).__name__} has no quantised layer")
    for layer in layers:
        layer._accumulate(mode)


def _share(layer: PackedLayer) -> tuple[Any, ...]:
    """Another process shares the buffers themselves: a temporary would be gone before it starts."""
    attributes = nn.Module.__getstate__(layer)  # type: ignore[no-untyped-call]
    return copyreg.__newobj__, (type(layer),), attributes  # type: ignore[attr-defined]
