"""The handle behind whatever a user calls a CUDA or HIP stream."""

from __future__ import annotations

import operator
import threading
from collections.abc import Hashable
from typing import Any

from onedpy.errors import InvalidArgument

PER_THREAD = 2
"""The last of the handles that name a default stream. All others are addresses."""
_FIRST_ADDRESS = 4096


def stream_handle(native: Any) -> int:
    """From an integer, the `__cuda_stream__` protocol, PyTorch, CuPy or a vendor's binding."""
    if hasattr(native, "__cuda_stream__"):
        handle = native.__cuda_stream__()[1]
    elif "stream" in type(native).__name__.lower() and hasattr(native, "__int__"):
        handle = int(native)
    else:
        handle = getattr(native, "cuda_stream", getattr(native, "ptr", native))
    if hasattr(handle, "__index__") and not isinstance(handle, bool):
        handle = operator.index(handle)
        if 0 <= handle <= PER_THREAD or _FIRST_ADDRESS <= handle < 2**63:
            return int(handle)
    raise InvalidArgument(
        f"native must be a stream's handle, or a stream of PyTorch, CuPy or cuda-python: {native!r}"
    )


def stream_identity(handle: int) -> Hashable:
    """Equal for handles that mean the same stream."""
    return (handle, threading.get_ident()) if handle == PER_THREAD else handle
