"""From a request and its arguments' signatures to all that a call then needs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution import arguments, verbose
from onedpy.execution.arguments import Hazard
from onedpy.execution.binding import Bound, bind
from onedpy.execution.linker import Executable, link
from onedpy.execution.resolved import resolve
from onedpy.functional.frameworks import MEMORIES, Framework, row_major_strides
from onedpy.functional.requests import VALUES, Request, Tensor, written
from onedpy.memory.arrays import Signature
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.memory import Memory
from onedpy.memory.scratchpad import Scratchpad
from onedpy.runtime.engine import Engine
from onedpy.runtime.launch import Address
from onedpy.symbolic import recomputed

Allocate = Callable[[], Any]


class CallPlan(NamedTuple):
    """The slots of its executable are the call's arguments, and then the results that it makes."""

    executable: Executable
    results: tuple[tuple[Allocate, Framework], ...]
    """For each result that is not given, what makes it and the framework that it belongs to."""
    scratch: Allocate | None
    hazards: tuple[Hazard, ...]
    number_types: tuple[tuple[int, DataType], ...]
    """The slot and the type of each argument that is a number."""
    nbytes: int


def plan_call(
    request: Request,
    leader: Framework,
    engine: Engine,
    misalignments: Mapping[str, int],
    signatures: Sequence[Signature],
) -> CallPlan:
    """`misalignments` has an entry for each argument, in the order of the signatures."""
    start, device = time.perf_counter(), engine.device
    outputs = written(request, misalignments)
    bound = {
        name: arguments.checked(device, name, signature, misalignment, is_output=name in outputs)
        for (name, misalignment), signature in zip(misalignments.items(), signatures, strict=True)
    }
    hazards_of = bound.copy()
    shapes = {name: tuple(signature[0]) for name, signature in zip(bound, signatures, strict=True)}
    descs = {name: argument.desc for name, argument in bound.items() if argument.desc}
    # A number's type is not known yet, and makes no difference to the results'.
    given = {name: Tensor((), DataType.f32) for name in bound}
    given |= {n: Tensor(shapes[n], desc.dtype, None, desc.strides) for n, desc in descs.items()}
    results = request.results(given)
    made = {name: tensor for name, tensor in results.items() if name not in bound}
    for name, tensor in made.items():
        descs[name] = _desc(tensor.shape, tensor.dtype, tensor.layout)
        bound[name] = Bound(descs[name], Address(name))
    is_double = any(descs[n].dtype is DataType.f64 for n in VALUES if n in descs)
    numbers = {name: _number_type(name, is_double) for name in bound if name not in descs}
    for name in numbers.keys() & outputs:
        raise InvalidArgument(f"{name} is to be written, so it must be an array or a Memory")
    descs |= {name: MemoryDesc([1], dtype) for name, dtype in numbers.items()}

    operation, descs = request.operation({**given, **results}, descs)  # type: ignore[assignment]
    for name, expected in operation.arguments.items():
        # Execution is blind to dims of 1, so it would take a row of scales for a column.
        if descs[name].dims != expected.dims:
            raise InvalidArgument(
                f"{name} has dims {shapes[name]}, expected {expected.dims}: each must be 1 or its "
                f"tensor's, unless `groups` divides that. Dims align from the last, so one value "
                f"for each row has dims (rows, 1)"
            )
    bound |= {
        name: bound[name]._replace(desc=descs[name]) for name in bound.keys() - numbers.keys()
    }
    resolved, scratch = resolve(device, operation), Scratchpad()
    executable = link(device, bind(resolved, bound, scratch), tuple(bound), scratch.size)
    if verbose.is_enabled():
        verbose.log("create", resolved, resolved.descs, start)

    size = executable.scratch_size
    return CallPlan(
        executable,
        tuple(_allocator(leader, engine, tensor) for tensor in made.values()),
        _array_allocator(leader, (size,), (1,), DataType.u8, engine) if size else None,
        arguments.hazards(operation, hazards_of),
        tuple((list(bound).index(name), dtype) for name, dtype in numbers.items()),
        sum(argument.desc.size for argument in bound.values() if argument.desc),
    )


def _number_type(name: str, is_double: bool) -> DataType:
    if name.endswith("_zero_points"):
        return DataType.s32
    return DataType.f64 if is_double else DataType.f32


def _desc(shape: tuple[int, ...], dtype: DataType, layout: MemoryDesc | str | None) -> MemoryDesc:
    return layout if isinstance(layout, MemoryDesc) else MemoryDesc(shape or (1,), dtype, layout)


def _allocator(leader: Framework, engine: Engine, tensor: Tensor) -> tuple[Allocate, Framework]:
    """A result is one of the leader's arrays if such an array can hold it, or else a Memory."""
    shape, dtype, layout, _ = tensor
    desc = _desc(shape, dtype, layout)
    if desc.strides and not (desc.is_padded or desc.offset) and leader.holds(desc):
        strides = desc.strides[: len(shape)] if layout else row_major_strides(shape)
        return _array_allocator(leader, shape, strides, dtype, engine), leader
    return _memory_allocator(leader, engine, shape, dtype, layout), MEMORIES


@recomputed
def _array_allocator(leader: Framework, *description: Any) -> Allocate:
    return leader.allocator(*description)


@recomputed
def _memory_allocator(leader: Framework, engine: Engine, *description: Any) -> Allocate:
    desc = _desc(*description)
    if not leader.has_streams:
        return lambda: Memory(desc, engine)
    allocate_bytes = leader.allocator((desc.size,), (1,), DataType.u8, engine)
    return lambda: Memory(desc, engine, allocate_bytes())
