"""SYCL queues and events."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import dpctl

from onedpy.runtime.device import Device, Launch, Marker, Queue


class SyclMarker(Marker):
    def __init__(self, event: Any) -> None:
        self.event = event

    def wait(self) -> None:
        self.event.wait()

    def is_reached(self) -> bool:
        return bool(self.event.execution_status == dpctl.event_status_type.complete)


class OrderedQueue(Queue):
    """A `dpctl.SyclQueue`. If it is out of order, as dpctl's are by default, barriers order it."""

    def __init__(self, device: Device, native: Any) -> None:
        super().__init__(device, native)
        self._is_in_order = native.is_in_order
        # Its scratch and held arguments are released next. This also runs at exit.
        weakref.finalize(self, native.wait)

    def run(self, launches: Iterable[Launch]) -> None:
        if self._is_in_order:
            for launch in launches:
                launch(self.native)
            return
        self.native.submit_barrier()
        for launch in launches:
            try:
                launch(self.native)
            finally:
                self.native.submit_barrier()

    def synchronize(self) -> None:
        self.native.wait()

    def mark(self) -> Marker:
        return SyclMarker(self.native.submit_barrier())

    def wait_for(self, marker: Marker) -> None:
        assert isinstance(marker, SyclMarker)
        self.native.submit_barrier([marker.event])
