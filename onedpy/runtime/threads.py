"""How many threads the CPU engine uses."""

from __future__ import annotations

import os

from onedpy.errors import InvalidArgument

MAX_THREADS = 1024

_chosen: int | None = None


def set_num_threads(count: int | None) -> None:
    """Run CPU primitives on at most `count` threads from now on. None restores the default."""
    global _chosen
    _chosen = None if count is None else _checked("the thread count", count)


def get_num_threads() -> int:
    """What was set, or else ONEDPY_NUM_THREADS, or else the processors this process may use."""
    global _chosen
    if _chosen is None:
        text = os.environ.get("ONEDPY_NUM_THREADS") or str(processors())
        _chosen = _checked("ONEDPY_NUM_THREADS", int(text) if text.isdecimal() else text)
    return _chosen


def processors() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, MAX_THREADS)


def _checked(name: str, count: object) -> int:
    if not isinstance(count, int) or not 1 <= count <= MAX_THREADS:
        raise InvalidArgument(f"{name} must be an integer from 1 to {MAX_THREADS}, not {count!r}")
    return count
