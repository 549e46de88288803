"""Running a one-call function: whose stream it uses, and what kind its results are.

The first array leads, and `out` comes first. Its library allocates the results and the scratch.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from onedpy.concurrency import BoundedCache
from onedpy.errors import InvalidArgument
from onedpy.execution import arguments
from onedpy.execution.arguments import NUMBER, is_number
from onedpy.execution.shapes import ShapeCache
from onedpy.functional.frameworks import MEMORIES, NUMPY, PYTORCH, Framework, framework_of
from onedpy.functional.guards import GuardedCalls, TensorCall
from onedpy.functional.plans import CallPlan, plan_call
from onedpy.functional.requests import INDICES, VALUES, Request, written
from onedpy.memory import arrays, dlpack
from onedpy.memory.arrays import Signature
from onedpy.memory.dtypes import DataType
from onedpy.memory.memory import Memory
from onedpy.runtime.engine import Engine

MAX_PLANS = 2048
PARAMETERS = ("_scales", "_zero_points")
ROW_MAJOR = (*PARAMETERS, "indices", "factors", "key_lengths")
"""The endings of the arguments that are copied if they are in any other layout."""

_plans: BoundedCache[Hashable, CallPlan] = BoundedCache(MAX_PLANS)
_shapes = ShapeCache()
_tensor_calls = GuardedCalls()


def call(request: Request, given: dict[str, Any]) -> Sequence[Any]:
    """The results of a request, for arguments by their names in the primitive."""
    torch = arrays.loaded_torch()
    if torch is not None and (torch.compiler.is_dynamo_compiling() or arrays.is_traced(torch)):
        from onedpy.functional import torch_op

        return torch_op.traced_call(request, given)
    try:
        return run(request, given)
    except TypeError:
        _require_hashable(request)
        raise


def run(request: Request, given: dict[str, Any]) -> Sequence[Any]:
    """`call`, where nothing is being traced."""
    if framework_of(next(iter(given.values()))) is PYTORCH and (key := _tensor_key(request, given)):
        repeated = _tensor_calls.repeat(key, given.values())
        if repeated is not None:
            return [*_written(request, given), *repeated] if "dst" in given else repeated
    leader, engine = _leader(given)
    if (results := _launch(request, leader, engine, given, is_prepared=False)) is not None:
        return results
    # Some argument is of a new kind, or has to be converted.
    ready = {name: _prepared(name, request, given, leader, engine) for name in given}
    results = _launch(request, leader, engine, ready, is_prepared=True)
    assert results is not None
    outputs = written(request, given)
    for name in outputs:
        if ready[name] is not given[name]:
            given[name][...] = ready[name]
    return [*(given[name] for name in outputs), *results[len(outputs) :]]


def _require_hashable(request: Request) -> None:
    """Options are checked when a call is planned, which one that cannot be a key never reaches."""
    for name, value in request._asdict().items():
        if not isinstance(value, Hashable):
            raise InvalidArgument(f"{name} must be a single value, not {value!r}") from None


def _written(request: Request, given: Mapping[str, Any]) -> list[Any]:
    """The outputs that were given, once autograd has been told that they have changed."""
    outputs = [given[name] for name in written(request, given)]
    for output in outputs:
        arrays.note_write(output)
    return outputs


def _tensor_key(request: Request, given: Mapping[str, Any]) -> Hashable:
    """A call's key in `_tensor_calls`, or None if the call cannot be among those."""
    torch = sys.modules["torch"]
    if torch.autograd.forward_ad._current_level >= 0:
        return None
    try:
        return type(request), request, *given, *map(torch.Tensor.shape.__get__, given.values())
    except (TypeError, RuntimeError):  # A value is no tensor, or is a nested one.
        return None


def _leader(given: Mapping[str, Any]) -> tuple[Framework, Engine]:
    memory = None
    for value in given.values():
        framework = framework_of(value)
        if framework is MEMORIES:
            memory = memory or value
        elif framework is not None:
            return framework, framework.engine(value)
    return (NUMPY, NUMPY.engine(None)) if memory is None else (MEMORIES, memory.engine)


def _launch(
    request: Request, leader: Framework, engine: Engine, given: dict[str, Any], is_prepared: bool
) -> Sequence[Any] | None:
    """None, unless the arguments have been prepared or their like has been seen before."""
    signatures, slots, owners, has_foreign_arrays = [], [], [], not leader.has_streams
    for name, value in given.items():
        framework = framework_of(value)
        try:
            if framework is not None:
                signature, slot, owner = framework.locate(value)
            elif name.endswith(PARAMETERS) and is_number(value):
                signature, slot, owner = NUMBER, 0, None
            elif is_prepared:
                signature, slot, owner = engine.device.locate(value, leader.stream(engine).queue)
            else:
                return None
        except InvalidArgument as error:
            if not is_prepared:
                return None
            raise InvalidArgument(f"{name}: {error}") from None
        if framework is not leader and owner is not None:
            has_foreign_arrays = True
        signatures.append(signature)
        slots.append(slot)
        owners.append(owner)

    device = engine.device
    misalignments = [slot % device.alignment for slot in slots]
    key = (type(request), request, leader, *given, *misalignments, *signatures)
    plan = _plans.get(key)
    if plan is None:
        if not is_prepared and not all(_is_ready(name, given[name], engine) for name in given):
            return None
        plan = _plans.add(
            key, _find_plan(request, leader, engine, given, misalignments, signatures)
        )
    executable, allocators, allocate_scratch, hazards, number_types, _ = plan

    allocates_tensors = leader is PYTORCH and all(maker is PYTORCH for _, maker in allocators)
    if allocates_tensors and not is_prepared and (tensor_key := _tensor_key(request, given)):
        makers = tuple(allocate for allocate, _ in allocators)
        repeatable = TensorCall(executable, makers, allocate_scratch, device)
        _tensor_calls.add(tensor_key, given.values(), repeatable, hazards)

    for hazard in hazards:
        output, other, low, high, _ = hazard
        if low < (distance := slots[other] - slots[output]) < high:
            arguments.check_overlap(hazard, tuple(given), signatures, distance)
    for slot, dtype in number_types:
        name = tuple(given)[slot]
        slots[slot] = arguments.number_bits(name, given[name], dtype)
    results = []
    for allocate, framework in allocators:
        results.append(result := allocate())
        slots.append(framework.address(result))

    if has_foreign_arrays and not device.is_synchronous:
        _submit(plan, leader, engine, given, slots, [*owners, *results])
    elif allocate_scratch is None:
        executable.run(leader.native_stream(engine), 0, *slots)
    else:
        scratch = allocate_scratch()
        executable.run(leader.native_stream(engine), leader.address(scratch), *slots)

    if not leader.has_streams:
        results = [maker.result(r) for r, (_, maker) in zip(results, allocators, strict=True)]
    return [*_written(request, given), *results] if "dst" in given else results


def _find_plan(
    request: Request,
    leader: Framework,
    engine: Engine,
    given: Mapping[str, Any],
    misalignments: Sequence[int],
    signatures: Sequence[Signature],
) -> CallPlan:
    plan = partial(plan_call, request, leader, engine, dict(zip(given, misalignments, strict=True)))
    key = type(request), request, leader, *given, *misalignments
    return _shapes.find_by_signatures(key, signatures, plan)


def _submit(
    plan: CallPlan,
    leader: Framework,
    engine: Engine,
    given: Mapping[str, Any],
    slots: Sequence[int],
    owners: Sequence[object],
) -> None:
    """Run on a device with arguments that the leader's allocator knows nothing of."""
    stream = leader.stream(engine)
    if leader is MEMORIES:
        engine.device.require_may_block()
        engine.device.synchronize()
    for value in given.values():
        framework = framework_of(value)
        if framework is not leader and (arrays.is_tensor(value) or arrays.is_cupy(value)):
            dlpack.consume(value, False, int(stream.queue))  # Ours then waits for its stream.
    stream.submit(plan.executable, slots, owners, plan.nbytes, has_arrays=True)
    if not leader.has_streams:
        stream.wait()


def _is_ready(name: str, value: Any, engine: Engine) -> bool:
    """Whether an array or a number can be used on the engine as it is."""
    framework = framework_of(value)
    if framework is None:
        return True
    return framework.engine(value) is engine and _converted(name, value, framework) is value


def _converted(name: str, array: Any, framework: Framework) -> Any:
    if name.endswith("_zero_points"):
        array = framework.narrowed(framework.shareable(array, row_major=True))
    array = framework.shareable(array, row_major=name.endswith(ROW_MAJOR))
    if framework is NUMPY and array.dtype.kind == "V" and DataType.of(array.dtype).bits == 4:
        if name == "dst":
            raise InvalidArgument("it must be a Memory, or an array of 8 bits or more")
        return Memory.from_array(array, NUMPY.engine(array))
    return array


def _prepared(
    name: str, request: Request, given: Mapping[str, Any], leader: Framework, engine: Engine
) -> Any:
    """An argument as a number for a slot, or as a tensor that a descriptor can describe."""
    value, is_output = given[name], name in written(request, given)
    try:
        if framework := framework_of(value):
            if (own := framework.engine(value)) is not engine:
                raise InvalidArgument(f"it is on {own}, but other arrays are on {engine}")
            if is_output and not getattr(getattr(value, "flags", None), "writeable", True):
                raise InvalidArgument("it is read-only, but is to be written")
            return _converted(name, value, framework)
        if name.endswith(PARAMETERS) and is_number(value):
            return value
        if hasattr(value, "__dlpack__"):
            is_local = is_output or dlpack.device_of(value) == engine.device.dlpack_device
            return value if is_local else Memory.from_array(value, engine)
        if is_output or not (is_number(value) or isinstance(value, list | tuple)):
            raise InvalidArgument(f"expected an array or a Memory, got {type(value).__name__}")
        return leader.from_numpy(_from_python(name, request, given), engine)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}: {error}") from None


def _type_name(tensor: Any) -> str:
    return str(tensor.desc.dtype if isinstance(tensor, Memory) else getattr(tensor, "dtype", ""))


def _from_python(name: str, request: Request, given: Mapping[str, Any]) -> Any:
    """Python's numbers are f32 if there are arrays and nothing is f64, and otherwise f64."""
    values = arrays.host_numbers(given[name])
    # f32 would round the integers that are stored in a table of s32.
    is_stored = name == "src" and _type_name(given.get("dst")).endswith(("s32", "int32"))
    if name.endswith("_zero_points") or (is_stored and values.dtype.kind == "i"):
        return NUMPY.narrowed(values)
    if name in INDICES:
        if values.size and values.dtype.kind not in "iu":
            raise InvalidArgument(f"expected integers, got {values.dtype}")
        if (values.astype(INDICES[name]) != values).any():
            raise InvalidArgument(f"a value is outside the range of {INDICES[name]}")
        return values.astype(INDICES[name])
    tensors = (given[name] for name in VALUES if framework_of(given.get(name)))
    types = list(map(_type_name, tensors))
    wants_doubles = request.dtype is not None and DataType.of(request.dtype) is DataType.f64
    if wants_doubles or not types or any(dtype.endswith(("f64", "float64")) for dtype in types):
        return values.astype(np.float64)
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    vanishes = name.endswith("_scales") and ((narrow == 0) != (values == 0)).any()
    if vanishes or (np.isinf(narrow) != np.isinf(values)).any():
        raise InvalidArgument("a value is outside the range of f32")
    return narrow
