"""Binding: from an operation and its arguments' descriptors to launches that name their slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution import verbose
from onedpy.execution.implementation import Addresses, Step, generic, schedule
from onedpy.execution.resolved import ResolvedOperation
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Axis, Factor
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.runtime.device import Device
from onedpy.runtime.launch import SCRATCH, Address, Launch


class Bound(NamedTuple):
    """What binding needs to know of an argument."""

    desc: MemoryDesc | None
    """None for a number, whose bits are the value of its slot."""
    address: Address
    misalignment: int = 0
    """The remainder of the address by the device's alignment for this argument."""


def bind(
    resolved: ResolvedOperation, arguments: Mapping[str, Bound], scratch: Scratchpad
) -> list[Launch]:
    """Check the arguments against the operation, and list the launches of one execution.

    Numbers, and tensors that are not aligned for the kernels, get a place in `scratch`.
    """
    device, operation = resolved.device, resolved.operation
    tensors = {name: bound.desc for name, bound in arguments.items() if bound.desc}
    tensors.pop("scratchpad", None)
    descs = operation.actual_descs(resolved.descs, tensors)
    steps, bookings = resolved.schedule(descs)

    addresses: dict[str, Address] = {}
    before: list[Launch] = []
    after: list[Launch] = []
    for name in descs:
        given, address, misalignment = arguments[name]
        if given is None:
            addresses[name] = book(scratch, name, 8)
            before += device.store(addresses[name], address)
            continue
        skip, desc = given.rebased()
        addresses[name] = address = address + skip
        if (lead := (misalignment + skip) % device.alignment) and not desc.is_empty:
            addresses[name] = copy = book(scratch, name, desc.size)
            before += device.copy(copy, address, desc.size)
            if name in operation.outputs:
                after += _copy_back(device, desc, address, lead, copy)

    base = _user_scratchpad(device, arguments.get("scratchpad"), bookings.size)
    addresses |= bookings.addresses(base or book(scratch, "steps", bookings.size))
    launches = [*before, *_launches(steps, addresses), *after]
    return verbose.logged(launches, resolved, descs) if verbose.is_enabled() else launches


def bind_jointly(
    executions: Sequence[tuple[ResolvedOperation, Mapping[str, Bound]]],
) -> list[Launch] | None:
    """One launch for independent executions on the same src, or None if there is none that pays.

    The arguments must all be aligned tensors.
    """
    siblings, logs = [], []
    for resolved, arguments in executions:
        tensors = {name: bound.desc for name, bound in arguments.items() if bound.desc}
        descs = resolved.operation.actual_descs(resolved.descs, tensors)
        steps, _ = resolved.schedule(descs)
        if len(steps) != 1:
            return None
        siblings.append((steps[0], {name: bound.address for name, bound in arguments.items()}))
        logs.append((resolved, descs))
    if (joint := siblings[0][0].joint_launches(siblings)) is None:
        return None
    launches = list(joint)
    for resolved, descs in logs if verbose.is_enabled() else ():
        launches = verbose.logged(launches, resolved, descs)
    return launches


def book(scratch: Scratchpad, name: str, size: int) -> Address:
    """Reserve bytes in an execution's scratch."""
    return SCRATCH + scratch.bookings[scratch.book(name, size)].offset


def _launches(steps: Sequence[Step], addresses: Addresses) -> list[Launch]:
    return [launch for step in steps for launch in step.launches(addresses)]


def _user_scratchpad(device: Device, given: Bound | None, size: int) -> Address | None:
    """Its address, unless there is none or it is not aligned well enough to be used."""
    if given is None or given.desc is None:
        return None
    skip, desc = given.desc.rebased()
    if desc.dtype is not DataType.u8 or not desc.is_dense or desc.size < size:
        raise InvalidArgument(f"scratchpad is {given.desc}, expected at least {size} contiguous u8")
    return None if (given.misalignment + skip) % device.scratch_alignment else given.address + skip


def _copy_back(
    device: Device, desc: MemoryDesc, address: Address, lead: int, copy: Address
) -> Sequence[Launch]:
    """Bring an output from its aligned copy to `address`, and leave the gaps between its rows."""
    if desc.is_dense:
        return device.copy(address, copy, desc.size)
    # A kernel is given an aligned address, so the bytes after that go into the descriptor.
    src, dst = Operand("copy", _bytewise(desc, 0)), Operand("output", _bytewise(desc, lead))
    problem = Elementwise(src=Quantized(src), dst=Quantized(dst))
    steps = schedule(generic(device, problem), problem, Scratchpad())
    return _launches(steps, {"copy": copy, "output": address + -lead})


def _bytewise(desc: MemoryDesc, lead: int) -> MemoryDesc:
    """A rebased tensor that starts `lead` bytes on: as u8 with one more dim, unless it is 4-bit."""
    if desc.dtype.bits == 4:
        return MemoryDesc.from_axes(
            desc.dims,
            desc.dtype,
            desc.axes,
            offset=2 * lead + desc.offset,
            padded_dims=desc.padded_dims,
        )
    width = desc.dtype.bits // 8
    axes = [
        Axis(axis.stride * width, tuple(Factor(size, s * width) for size, s in axis.blocks))
        for axis in desc.axes
    ]
    dims, padded = (*desc.dims, width), (*desc.padded_dims, width)
    return MemoryDesc.from_axes(
        dims, DataType.u8, (*axes, Axis(1)), offset=lead, padded_dims=padded
    )
