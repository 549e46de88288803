"""Chains of primitives that are linked into one executable, and called on PyTorch's tensors.

Plans hold no tensors, so all the layers of one format share them. Scratch comes from PyTorch's
allocator, so it follows PyTorch's streams and graphs, and nothing stays behind.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import onedpy as od
from onedpy.execution.binding import Bound, bind, bind_jointly, book
from onedpy.execution.linker import Executable, link
from onedpy.execution.resolved import ResolvedOperation
from onedpy.execution.shapes import ShapeCache
from onedpy.functional.frameworks import row_major_strides, tensor_allocator
from onedpy.functional.guards import GuardedCalls, TensorCall
from onedpy.memory.arrays import storage_of
from onedpy.memory.scratchpad import Scratchpad
from onedpy.runtime.device import Device
from onedpy.runtime.launch import Address, Launch

Arguments: TypeAlias = dict[str, Bound]
Execution: TypeAlias = tuple[ResolvedOperation, Arguments]
Result: TypeAlias = tuple[tuple[int, ...], torch.dtype]

MAX_PLANNERS = 256

calls = GuardedCalls()


class Chain:
    """Launches, and the scratch that they share."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.scratch = Scratchpad()

    def temporary(self, desc: od.MemoryDesc) -> Bound:
        return Bound(desc, book(self.scratch, self._fresh_name(), desc.size))

    def add(self, resolved: ResolvedOperation, arguments: Arguments) -> None:
        self.launches += bind(resolved, arguments, self.scratch.nested(self._fresh_name()))

    def add_jointly(self, executions: Sequence[Execution]) -> bool:
        """Add one launch for them all, if there is one that pays, and say whether there was."""
        launches = bind_jointly(executions)
        self.launches += launches or ()
        return launches is not None

    def _fresh_name(self) -> str:
        return str(len(self.scratch.bookings))


class Plan(NamedTuple):
    executable: Executable


class Planner(ABC):
    """Plans one chain for any number of rows. Its slots are the inputs and then the results."""

    def __init__(self, engine: od.Engine, slots: Sequence[str]) -> None:
        self._device, self._slots, self._shapes = engine.device, slots, ShapeCache()
        self._device.require_shared_runtime()

    @abstractmethod
    def fill(self, chain: Chain, sizes: Sequence[int]) -> None:
        """Add the primitives for these sizes, which may be symbols."""

    def call(self, sizes: list[int], results: Sequence[Result], device: torch.device) -> TensorCall:
        executable = self._shapes.find(None, sizes, self._plan).executable
        allocators = (tensor_allocator(s, row_major_strides(s), t, device) for s, t in results)
        size = executable.scratch_size
        scratch = tensor_allocator((size,), (1,), torch.uint8, device) if size else None
        return TensorCall(executable, tuple(allocators), scratch, self._device)

    def _plan(self, sizes: Sequence[int]) -> Plan:
        self.fill(chain := Chain(), sizes)
        return Plan(link(self._device, chain.launches, self._slots, chain.scratch.size))


class PrimitivePlanner(Planner):
    """Plans one primitive. Its sizes are the rows of the arguments in `sized`.

    An argument is in the slot of its name, unless `places` has its address.
    """

    def __init__(
        self,
        pd: od.PrimitiveDesc,
        slots: Sequence[str],
        sized: Sequence[str],
        places: Mapping[str, Address] | None = None,
    ) -> None:
        super().__init__(pd.engine, slots)
        self._resolved, self._sized, self._places = pd.resolved, sized, places or {}

    def fill(self, chain: Chain, sizes: Sequence[int]) -> None:
        resolved = self._resolved
        pairs = zip(self._sized, sizes, strict=True)
        given = {name: with_rows(resolved.descs[name], rows) for name, rows in pairs}
        descs = resolved.operation.actual_descs(resolved.descs, given)
        places = {name: self._places.get(name, Address(name)) for name in descs}
        chain.add(resolved, {name: Bound(desc, places[name]) for name, desc in descs.items()})


def with_rows(desc: od.MemoryDesc, rows: int) -> od.MemoryDesc:
    return desc.with_extents((rows, *desc.dims[1:]))


def run(key: Hashable, inputs: Sequence[Tensor], plan: Callable[[], TensorCall]) -> list[Tensor]:
    """The results of a call, which `plan` checks and plans unless it has run on such inputs."""
    dense = [_dense(tensor) for tensor in inputs]  # A copy must live until the launch.
    results = calls.repeat(key, dense)
    if results is None:
        calls.add(key, dense, call := plan())
        results = call.run([tensor.data_ptr() for tensor in dense])
    return results


def _dense(tensor: Tensor) -> Tensor:
    """The tensor if its elements are aligned and contiguous, or else a copy."""
    storage_of(tensor)
    if tensor.data_ptr() % Device.alignment or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor
