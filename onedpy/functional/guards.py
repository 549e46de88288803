"""Repeating a call on PyTorch tensors that are like some seen before, in a few microseconds.

Reading a tensor's attributes from Python costs as much as launching a kernel. The guards that
torch.compile puts before a graph compare all of them in one native call: class, type, device,
sizes, strides, `requires_grad`, and the dispatch keys, which tell of sparse or lazy tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from onedpy.concurrency import BoundedCache
from onedpy.execution.arguments import Hazard
from onedpy.execution.linker import Executable
from onedpy.memory.arrays import span_of
from onedpy.runtime.device import Device

MAX_KEYS = 4096
MAX_VARIANTS = 16
"""The most calls for one key. They differ in what the key leaves out, such as the device."""


class TensorCall(NamedTuple):
    """An executable whose slots are the given tensors and then the results that it allocates."""

    executable: Executable
    allocators: tuple[Callable[[], Any], ...]
    allocate_scratch: Callable[[], Any] | None
    device: Device

    def run(self, slots: list[int]) -> list[Any]:
        """The results for the inputs at these addresses, on PyTorch's current stream."""
        executable, allocators, allocate_scratch, device = self
        results = []
        for allocate in allocators:
            results.append(result := allocate())
            slots.append(result.data_ptr())
        scratch = None if allocate_scratch is None else allocate_scratch()
        stream = 0
        if not device.is_synchronous:
            stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(device.index)
        executable.run(stream, 0 if scratch is None else scratch.data_ptr(), *slots)
        return results


class _Variant(NamedTuple):
    matches: Callable[..., bool]
    spans: tuple[int, ...]
    """The bytes from each tensor's address to the end of its last element."""
    alignment: int
    requires_grad: bool
    hazards: tuple[Hazard, ...]
    run: Callable[[list[int]], list[Any]]


class GuardedCalls:
    """Calls by a key and by their tensors. The caller must have ruled out tracers and tangents.

    A key must fix the number of tensors, and should hold those of their sizes that may change.
    """

    def __init__(self) -> None:
        self._variants: BoundedCache[Hashable, tuple[_Variant, ...]] = BoundedCache(MAX_KEYS)

    def repeat(self, key: Hashable, tensors: Collection[Any]) -> list[Any] | None:
        """The call's results, or None if it is new or if any tensor needs a closer look."""
        for variant in self._variants.get(key, ()):
            if variant.matches(*tensors):
                break
        else:
            return None
        _, spans, alignment, requires_grad, hazards, run = variant
        if requires_grad and sys.modules["torch"].is_grad_enabled():
            return None
        addresses: list[int] = []
        for tensor in tensors:
            # A guard knows nothing of the storage, which sharding and offloading shrink to nothing.
            address, storage = tensor.data_ptr(), tensor.untyped_storage()
            end = address + spans[len(addresses)]
            if address % alignment or end > storage.data_ptr() + storage.nbytes():
                return None
            addresses.append(address)
        for output, other, low, high, _ in hazards:
            if low < addresses[other] - addresses[output] < high:
                return None
        return run(addresses)

    def add(
        self,
        key: Hashable,
        tensors: Collection[Any],
        call: TensorCall,
        hazards: tuple[Hazard, ...] = (),
    ) -> None:
        """Keep the call that was planned for these values, if all are plain, aligned tensors."""
        torch, alignment = sys.modules["torch"], call.device.alignment
        spans, requires_grad = [], False
        for tensor in tensors:
            is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
            if not is_plain or tensor.data_ptr() % alignment:
                return
            spans.append(span_of(tensor) * tensor.itemsize)
            requires_grad |= tensor.requires_grad
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        if not guards.check(*tensors):  # The guards never pass one tensor that is given twice.
            return
        variant = _Variant(guards.check, tuple(spans), alignment, requires_grad, hazards, call.run)
        self._variants.add(key, (variant, *self._variants.get(key, ()))[:MAX_VARIANTS])
