"""The disk cache of compiled kernels and tuning results.

It is only ever a saving: an entry that is damaged, unreadable or unwritable is made again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ONEDPY_CACHE_DIR") or Path(caches, "onedpy"))


def cached(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """The bytes that `make` gives. The repr of `key` must hold all that they depend on."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    path = directory() / f"{name}.{kind}"

    def checksum(data: bytes) -> bytes:
        return hashlib.sha256(name.encode() + data).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == checksum(entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    data = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, name)
            draft.write_bytes(checksum(data) + data)
            draft.replace(path)  # atomic, so a reader sees all of an entry or none
    return data
