"""Streams, events and interop tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onedpy.errors import InvalidArgument
from onedpy.memory.memory import Memory
from onedpy.runtime.device import Marker
from onedpy.runtime.engine import Engine


class Event:
    """The point that a stream had reached when it recorded this event."""

    def __init__(self, engine: Engine, marker: Marker) -> None:
        self.engine = engine
        self.marker = marker

    def wait(self) -> None:
        """Block until the work before the event has ended."""
        self.marker.wait()


class InteropHandle:
    """What an interop task gets: the native stream, and the addresses of memory."""

    def __init__(self, engine: Engine, native_stream: Any) -> None:
        self.engine = engine
        self.native_stream = native_stream
        self.used: list[Memory] = []

    def native_pointer(self, memory: Memory) -> int:
        """The address of the memory's buffer, which stays valid until the task's work has ended."""
        if not isinstance(memory, Memory) or memory.engine is not self.engine:
            raise InvalidArgument(f"memory must be a Memory on {self.engine}, not {memory!r}")
        self.used.append(memory)
        return memory.buffer.address


class Stream:
    """An in-order queue on an engine: a new one, or the caller's `native` stream, borrowed.

    It keeps the arguments of its work alive. Turn `keep_alive` off if they all come from an
    allocator that reuses memory in this stream's order, as PyTorch's and CuPy's do.
    """

    def __init__(self, engine: Engine, native: Any = None, *, keep_alive: bool = True) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArgument(f"engine must be an Engine, not {engine!r}")
        self.engine = engine
        self.queue = engine.device.queue(native)
        self.keep_alive = keep_alive
        self._native_owner = native

    def wait(self) -> None:
        """Block until all the work submitted so far has ended."""
        self.queue.wait()

    def record(self) -> Event:
        return Event(self.engine, self.queue.mark())

    def wait_event(self, event: Event) -> None:
        """Make later work on this stream wait for the event. Another engine's blocks the caller."""
        if not isinstance(event, Event):
            raise InvalidArgument(f"event must come from Stream.record(), not be {event!r}")
        if event.engine is self.engine:
            self.queue.wait_for(event.marker)
        else:
            event.wait()

    def interop_task(self, fn: Callable[[InteropHandle], object]) -> None:
        """Call `fn` with the engine current: what it enqueues runs in this stream's order."""
        if not callable(fn):
            raise InvalidArgument(f"fn must be callable, not {fn!r}")
        handle = InteropHandle(self.engine, self.queue.native)
        with self.queue.lock:
            try:
                self.queue.run([lambda _: fn(handle)])
            finally:
                self.queue.hold(handle.used, sum(memory.desc.size for memory in handle.used))

    def __repr__(self) -> str:
        return f"Stream({self.engine})"
