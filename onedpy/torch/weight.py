"""A quantised layer's `.weight`, for the modules that read it instead of calling the layer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import onedpy as od
from onedpy.torch.floats import is_transposed
from onedpy.torch.packed import Packing, format_of
from onedpy.torch.rounding import dequantize
from onedpy.torch.stored import Stored

if TYPE_CHECKING:
    from onedpy.torch.layer import PackedLayer
    from onedpy.torch.linear import QuantizedLinear

aten = torch.ops.aten

POWERS = {aten.mul_.Tensor: 1, aten.mul_.Scalar: 1, aten.div_.Tensor: -1, aten.div_.Scalar: -1}
"""The in-place operators that can be folded into the scales, and their operand's exponent."""


def of(layer: QuantizedLinear) -> Tensor:
    """The weight of a layer, in the float layer's shape and type."""
    if torch.compiler.is_compiling():  # The compiler drops the values if nothing reads them.
        return ReadOnly(values(layer))
    return Weight(layer, layer._weight_type())


def matrix(layer: PackedLayer, dtype: torch.dtype | None = None) -> Tensor:
    """A dequantised copy of a layer's weight, [N, K] or [experts, N, K]."""
    dtype = dtype or layer._weight_type()
    return _dequantize(layer.packed, layer.input_order, layer._key, dtype)  # type: ignore[no-any-return]


def values(layer: QuantizedLinear, dtype: torch.dtype | None = None) -> Tensor:
    """`matrix`, in the float layer's shape."""
    weight = matrix(layer, dtype)
    return weight.T.contiguous() if is_transposed(layer._float_class) else weight


def refuse_write() -> NoReturn:
    raise od.InvalidArgument(
        "a quantised layer's weight cannot be changed, since rounding would lose the change: "
        "make it before quantize_(), or after dequantize_()"
    )


class Holder(nn.Module):
    """The base of the modules whose `.weight` is that of a quantised layer."""

    # The parameters that the float module has, and this one lacks.
    _float_weights = ("weight",)

    def _weight_layer(self) -> QuantizedLinear:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """The dequantised weight, in the float layer's shape and type. It is computed at each use.

        Reading its shape, type or device costs nothing. A write raises InvalidArgument, unless it
        multiplies or divides the whole weight by a power of two, which goes into the scales.
        """
        return of(self._weight_layer())

    @weight.setter
    def weight(self, value: object) -> NoReturn:
        refuse_write()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """As in nn.Module, except that a new "weight" raises InvalidArgument."""
        if name == "weight":  # nn.Module sends an assigned Parameter here, past the setter.
            refuse_write()
        super().register_parameter(name, param)


class _Guarded(Tensor):
    """A tensor with no storage of its own, which refuses writes, to itself and to its views."""

    def _read(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Defining this also keeps nn.TransformerEncoderLayer off its fused float path."""
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
                return _export(func, args, kwargs or {})
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default) and isinstance(args[0], Weight):
            return Weight(args[0]._layer, args[0].dtype)
        if any(isinstance(tensor, _Guarded) for tensor in _written(func, args, kwargs)):
            if func not in POWERS or not isinstance(args[0], Weight):
                refuse_write()
            args[0]._layer._rescale(_power_of_two(args[1]) ** POWERS[func])
            return args[0]
        is_view = func.is_view and isinstance(args[0], _Guarded)
        args, kwargs = tree_map_only(_Guarded, lambda tensor: tensor._read(), (args, kwargs))
        result = func(*args, **kwargs)
        # In inference mode these operators are not decomposed, so they may be copies, not views.
        if func.overloadpacket in (aten.to, aten.contiguous, aten.reshape):
            is_view = is_view and result.untyped_storage() is args[0].untyped_storage()
        return tree_map_only(Tensor, ReadOnly, result) if is_view else result

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `weight.data *= 2` ends by assigning the weight to itself.
            refuse_write()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.setflags(write=False)
        return array

    def tolist(self) -> Any:
        return self._read().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise od.InvalidArgument("a quantised layer's weight has no address: use weight.clone()")

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())


class Weight(_Guarded):
    """A layer's weight, which is dequantised for each operation that needs its values."""

    _layer: QuantizedLinear

    def __new__(cls, layer: QuantizedLinear, dtype: torch.dtype) -> Weight:
        shape = layer.out_features, layer.in_features
        shape = shape[::-1] if is_transposed(layer._float_class) else shape
        with torch.inference_mode(False):  # A view shares its base's version counter.
            weight = Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=layer.packed.device
            )
        weight._layer = layer
        return weight

    def _read(self) -> Tensor:
        return values(self._layer, self.dtype)

    def data_ptr(self) -> NoReturn:
        self.__dlpack__()


class ReadOnly(_Guarded):
    """Values that have been read from a weight, as by a view of it. torch.compile can trace it."""

    _tensor: Tensor

    def __new__(cls, tensor: Tensor) -> ReadOnly:
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        with torch.inference_mode(False):
            view = Tensor._make_wrapper_subclass(
                cls, *layout, dtype=tensor.dtype, device=tensor.device
            )
        view._tensor = tensor
        return view

    def _read(self) -> Tensor:
        return self._tensor

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_tensor"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: object) -> ReadOnly:
        return ReadOnly(tensors["_tensor"])


def _export(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch.export records calls above the dispatcher, where it knows only plain tensors."""
    read = [leaf._tensor for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ReadOnly)]
    versions = [tensor._version for tensor in read]
    args, kwargs = tree_map_only(ReadOnly, ReadOnly._read, (args, kwargs))
    result = func(*args, **kwargs)
    if versions != [tensor._version for tensor in read]:
        refuse_write()
    storages = [tensor.untyped_storage() for tensor in read]
    return tree_map_only(
        Tensor, lambda t: ReadOnly(t) if t.untyped_storage() in storages else t, result
    )


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator's schema says it writes."""
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(p.name) for p in parameters if p.is_write])


def _power_of_two(factor: object) -> float:
    if not isinstance(factor, int | float) or math.frexp(factor)[0] != 0.5:
        refuse_write()
    return float(factor)


@torch.library.custom_op("onedpy::dequantize_weight", mutates_args=())
def _dequantize(packed: Tensor, order: Tensor | None, key: str, dtype: torch.dtype) -> Tensor:
    packing = Packing.find(key, packed.device)
    tensors = packing.unpack(packed) | ({} if order is None else {"input_order": order})
    return dequantize(Stored(packing.format, tensors), dtype)


@_dequantize.register_fake
def _(packed: Tensor, order: Tensor | None, key: str, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(format_of(key).shape, dtype=dtype)
