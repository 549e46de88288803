"""The CUDA driver's calling convention, turned into Python's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from onedpy.errors import BackendError


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status: nothing, one value or several."""
    if result[0]:
        text = cu.cuGetErrorString(result[0])[1] or b"unknown"
        raise BackendError(f"CUDA driver: {text.decode()} ({result[0].name})")
    return result[1] if len(result) == 2 else result[1:]


@contextmanager
def beside_capture() -> Iterator[None]:
    """Allow calls such as allocation, which would otherwise spoil a graph capture under way."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)
