"""The one-call functions as operators of PyTorch's, for torch.compile, export and make_fx."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from onedpy.errors import InvalidArgument
from onedpy.functional import calls, requests
from onedpy.functional.frameworks import torch_dtype
from onedpy.functional.requests import INDICES, KINDS, Request, written
from onedpy.memory import arrays
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Tag
from onedpy.primitives.post_ops import Eltwise, Sum

_library = torch.library.Library("onedpy", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("call(Tensor[] tensors, float[] numbers, str description) -> Tensor[]")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "call_(Tensor(a!)[] outputs, Tensor[] inputs, float[] numbers, str description) -> ()"
)


def traced_call(request: Request, given: dict[str, Any]) -> Sequence[Any]:
    """`calls.call` under a tracer. Floats travel apart from the text that describes the rest.

    `out` is copied to, since it may be an input too. Only a request that is `in_place` mutates.
    """
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    fields = request._asdict()
    if not tensors or isinstance(fields.get("layout"), MemoryDesc):
        return _untraceable(request, given)
    outputs, numbers = written(request, given), {}
    for name, value in given.items():
        if name in INDICES and isinstance(value, (int, torch.SymInt)):
            dtype = getattr(torch, INDICES[name])
            tensors[name] = next(iter(tensors.values())).new_full((), value, dtype=dtype)  # type: ignore[arg-type]
        elif isinstance(value, (int, float)) and name not in (*INDICES, *outputs, "mask"):
            numbers[name] = float(value)
        elif name not in tensors:
            return _untraceable(request, given)
    floats = [*numbers.values()]
    literals = [_without_floats(name, value, floats) for name, value in fields.items()]
    description = _describe(type(request).__name__, (*tensors, *numbers), *literals)
    if not description:
        return _untraceable(request, given)
    for tensor in tensors.values():
        arrays.require_no_derivative(tensor)
    values, count = [*tensors.values()], len(outputs)
    if getattr(request, "in_place", False):
        torch.ops.onedpy.call_(values[:count], values[count:], floats, description)
        return values[:count]
    results: list[Tensor] = torch.ops.onedpy.call(values, floats, description)
    return [given["dst"].copy_(results[0]), *results[1:]] if outputs else results


def _untraceable(request: Request, given: dict[str, Any]) -> Sequence[Any]:
    """torch.compile breaks its graph. Other tracers would silently leave the call out."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(calls.run)(request, given)  # type: ignore[no-any-return, no-untyped-call]
    if any(isinstance(value, Tensor) for value in given.values()):
        raise InvalidArgument(
            "a call can be traced only if its arguments and results are all tensors or numbers, "
            "and 4-bit or blocked data is a Memory: use onedpy.torch's layers for those"
        )
    return calls.run(request, given)


def _without_floats(name: str, value: Any, floats: list[float]) -> Any:
    """A field of a request, with its floats moved to a list. "..." marks where one was."""
    if name in ("post_ops", "factors") and value:
        return tuple(_without_floats("", op, floats) for op in value)
    if isinstance(value, Eltwise):
        floats += value.alpha, value.beta
        return "Eltwise", value.alg
    if isinstance(value, Sum):
        floats.append(value.scale)
        return "Sum", value.zero_point, value.dtype and value.dtype.value
    if isinstance(value, (Integral, torch.SymInt)):
        return value if isinstance(value, bool) else operator.index(value)
    if isinstance(value, (Real, torch.SymFloat)):
        floats.append(float(value))
        return "..."
    _require_no_tensor(name, value)
    return value


def _require_no_tensor(name: str, value: Any) -> None:
    """torch.jit.trace turns sizes into tensors, whose values would be frozen into the trace."""
    if isinstance(value, Tensor):
        raise InvalidArgument(f"{name} must be a single value, not a tensor")
    for item in value if isinstance(value, tuple) else ():
        _require_no_tensor(f"each entry of {name}", item)


def _with_floats(name: str, value: Any, floats: Iterator[float]) -> Any:
    if name == "post_ops":
        return tuple(op if isinstance(op, str) else _post_op(*op, floats=floats) for op in value)
    if name == "factors" and value:
        return tuple(_with_floats("", factor, floats) for factor in value)
    return next(floats) if value == "..." else value


def _post_op(kind: str, *fields: Any, floats: Iterator[float]) -> Eltwise | Sum:
    if kind == "Sum":
        return Sum(next(floats), *fields)
    return Eltwise(fields[0], next(floats), next(floats))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe(kind: str, names: tuple[str, ...], *values: Any) -> str:
    """A request as a Python literal. It is empty if a result would not be a tensor."""
    fields = KINDS[kind](*values)._asdict()
    for name in fields:
        if name.endswith("dtype") and fields[name] is not None:
            fields[name] = DataType.of(fields[name]).value
    is_blocked = any(character.isdigit() for character in fields.get("layout") or "")
    if is_blocked or (fields["dtype"] and DataType(fields["dtype"]).bits == 4):
        return ""
    return repr((kind, names, fields))


@lru_cache(1024)
def _parse(description: str, floats: tuple[float, ...], tensors: int) -> tuple[Request, Any, Any]:
    """The request, the names of its tensors, and its arguments that are numbers."""
    kind, names, fields = ast.literal_eval(description)
    rest = iter(floats)
    numbers = {name: next(rest) for name in names[tensors:]}
    fields = {name: _with_floats(name, value, rest) for name, value in fields.items()}
    return KINDS[kind](**fields), names[:tensors], numbers


def _arguments(
    tensors: list[Tensor], floats: list[float], description: str
) -> tuple[Request, dict[str, Any]]:
    request, names, numbers = _parse(description, tuple(floats), len(tensors))
    return request, {name: t.detach() for name, t in zip(names, tensors, strict=True)} | numbers


def _run(tensors: list[Tensor], floats: list[float], description: str) -> list[Tensor]:
    request, given = _arguments(tensors, floats, description)
    if "dst" in given:
        given["dst"] = given["dst"].clone(memory_format=torch.contiguous_format)
    return list(calls.run(request, given))


def _run_in_place(
    outputs: list[Tensor], inputs: list[Tensor], floats: list[float], description: str
) -> None:
    calls.run(*_arguments([*outputs, *inputs], floats, description))


def _fake(tensors: list[Tensor], floats: list[float], description: str) -> list[Tensor]:
    request, names, numbers = _parse(description, (1.0,) * len(floats), len(tensors))
    given = {name: requests.Tensor((), DataType.f32) for name in numbers}
    for name, tensor in zip(names, tensors, strict=True):
        dtype = DataType.s32 if name.endswith("_zero_points") else DataType.of(tensor.dtype)
        given[name] = requests.Tensor(tuple(tensor.shape), dtype, None, tensor.stride())
    results = []
    for shape, dtype, layout, _ in request.results(given).values():
        rank = len(shape)
        order = Tag.parse(layout, rank).order if isinstance(layout, str) else range(rank)
        options = {"dtype": torch_dtype(dtype), "device": tensors[0].device}
        results.append(torch.empty_permuted(shape, list(order), **options))
    return results


_library.impl("call", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("onedpy::call", _fake, lib=_library)
_library.impl("call_", _run_in_place, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("onedpy::call_", lambda *_: None, lib=_library)
