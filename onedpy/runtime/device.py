"""What a back end provides: a device, its in-order queues, and markers in them."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from onedpy.memory import scratchpad
from onedpy.memory.buffer import AddressSpace, Buffer
from onedpy.runtime.launch import Address, Launch, NativeLaunch

Work: TypeAlias = Callable[[Any], object]
"""A function that enqueues work on the native stream that it is given, without waiting for it."""

# Held arguments are released in batches, since an event for each execution would cost more host
# time than the launch. An execution counts as at least MIN_HELD_BYTES, to bound a batch's length.
BATCH_BYTES = 256 << 20
MIN_HELD_BYTES = 1 << 20


class Marker(ABC):
    """A point in a queue."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def is_reached(self) -> bool: ...


class Graph(ABC):
    """Work that the driver has captured, and can enqueue as a whole."""

    @abstractmethod
    def launch(self, native: Any) -> None: ...


class Queue(ABC):
    """An in-order queue, with its library scratch and the arguments of its unfinished work.

    A queue that owns its native stream must wait for it when it is dropped.
    """

    def __init__(self, device: Device, native: Any) -> None:
        self.device = device
        self.native = native
        self.lock: AbstractContextManager[Any] = threading.RLock()
        """Held from `scratch` to `hold`: threads that borrow one native stream share its queue."""
        self.is_enqueuing = False
        """Whether an execution is under way, which a signal handler may interrupt with another."""
        self._scratch: Buffer | None = None
        self._graph_scratch: tuple[int, Buffer] | None = None
        self._held: list[object] = []
        self._held_bytes = 0
        self._batches: deque[tuple[Marker, list[object]]] = deque()

    def __index__(self) -> int:
        """The native stream's handle, which is the value of an execution's first slot."""
        return int(self.native)

    @abstractmethod
    def run(self, work: Iterable[Work]) -> None:
        """Call each function with the native stream, while the device is current."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def mark(self) -> Marker: ...

    @abstractmethod
    def wait_for(self, marker: Marker) -> None:
        """Make later work wait for a marker of the same device."""

    def capture(self) -> int | None:
        """The id of the graph that the queue is being captured into, if any."""
        return None

    def seconds(self, work: Callable[[], None]) -> float:
        """How long the device takes over what `work` enqueues here."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    def scratch(self, size: int) -> int:
        """The address of at least `size` bytes, for the work that is enqueued next.

        A graph may be replayed at any time on any stream, so it gets blocks of its own.
        """
        if (graph := self.capture()) is not None:
            return self._scratch_of(graph, size)
        if self._scratch is None or self._scratch.size < size:
            if self._scratch is not None:
                self.hold(self._scratch, BATCH_BYTES)
            self._scratch = None
            self._scratch = self.device.allocate(size, zeroed=False)
        return self._scratch.address

    def run_with_own_scratch(
        self, run: Callable[..., None], size: int, slots: Sequence[int]
    ) -> None:
        """Run an executable between the launches of another, which is using the queue's scratch."""
        block = self.device.allocate(size, zeroed=False)
        try:
            run(self, block.address, *slots)
        finally:
            self.retain(block, size)

    def _scratch_of(self, graph: int, size: int) -> int:
        last_graph, block = self._graph_scratch or (None, None)
        if block is None or last_graph != graph or block.size < size:
            doubled = 2 * block.size if block and last_graph == graph else 0
            block = self.device.allocate(max(size, doubled), zeroed=False)
            self.give_to_graph(block)
            self._graph_scratch = graph, block._replace(owner=None)
        return block.address

    def give_to_graph(self, owner: object) -> None:
        """Keep `owner` alive for as long as the graph that is being captured exists.

        Unless a back end can tell when that is destroyed, it is kept for good.
        """
        self.device.graph_owned.append(owner)

    def retain(self, owner: object, size: int) -> None:
        """Keep `owner` alive for the work so far, whether that is running or being captured."""
        if self.capture() is None:
            self.hold(owner, size)
        else:
            self.give_to_graph(owner)

    def hold(self, owner: object, size: int) -> None:
        """Keep `owner`, which pins about `size` bytes, alive until the work so far has ended."""
        self._held.append(owner)
        self._held_bytes += max(size, MIN_HELD_BYTES)
        if self._held_bytes >= BATCH_BYTES and self.capture() is None:
            self._batches.append((self.mark(), self._held))
            self._held, self._held_bytes = [], 0
            while self._batches and self._batches[0][0].is_reached():
                self._batches.popleft()

    def wait(self) -> None:
        """Wait for all the work so far, and release what it held."""
        with self.lock:
            self.synchronize()
            self._batches.clear()
            self._held, self._held_bytes = [], 0


class Device(AddressSpace):
    """One device of a back end. Its constructor raises BackendError if it is not usable."""

    kind: str
    name: str
    alignment = 16
    """Steps only see addresses that are multiples of this: other arguments go through a copy."""
    scratch_alignment = scratchpad.ALIGNMENT
    """The same, for a user's scratchpad."""
    is_synchronous = False
    """Whether work has ended by the time that its launch returns."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.implementation_lists: Mapping[str, Sequence[type[Any]]] = {}
        """For each kind of problem, the implementations in order. One of them must be generic."""
        self.graph_owned: list[object] = []
        self._borrowed: dict[Hashable, Queue] = {}

    @abstractmethod
    def queue(self, native: Any = None) -> Queue:
        """A new queue, or the one over a user's native stream."""

    @abstractmethod
    def copy(self, dst: Address, src: Address, size: int) -> Sequence[Launch]:
        """The launches that copy bytes between two addresses of any alignment on the device."""

    @abstractmethod
    def store(self, dst: Address, slot: Address) -> Sequence[Launch]:
        """The launches that store a slot's eight bytes. A graph captures those by value."""

    def scope(self) -> tuple[Sequence[NativeLaunch], Sequence[NativeLaunch]]:
        """The calls that make the device current for native launches, and those that undo it."""
        return (), ()

    def graph(self, enqueue: Callable[[Queue], None]) -> Graph | None:
        """What `enqueue` puts on a queue, as a native graph, on a device that has those."""
        return None

    def implementations(self, kind: str) -> Sequence[type[Any]]:
        """The implementations of a kind of problem: none, if the back end has not listed it."""
        return self.implementation_lists.get(kind, ())

    @property
    def kernel_family(self) -> str:
        """The family of the first matmul in the list, which is the best that the device has."""
        first = self.implementations("matmul")[0]
        return str(first.family or first.name)

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The versions of the driver and libraries in use."""

    def borrowed(self, handle: Hashable, make: Callable[[], Queue]) -> Queue:
        """The one queue for a native stream: wrapping a stream again and again costs nothing."""
        return self._borrowed.get(handle) or self._borrowed.setdefault(handle, make())
