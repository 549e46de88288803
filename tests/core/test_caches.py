"""The primitive cache is bounded, and the disk cache is only ever a saving."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import onedpy as od
from onedpy.primitives.descriptor import CACHE_CAPACITY
from onedpy.runtime.cache import cached

BINARY = bytes(range(256)) * 1000


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONEDPY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_primitive_cache_keeps_recent_problems_and_no_more(cpu):
    def describe(size):
        desc = od.MemoryDesc((size,), "e8m0")
        return od.reorder_pd(cpu, desc, desc, impl="ref")

    stale, recent = weakref.ref(describe(1)), weakref.ref(describe(2))
    for size in range(3, 3 + CACHE_CAPACITY):
        describe(size)
        if size % 100 == 0:
            assert describe(2) is recent()
    gc.collect()
    assert stale() is None
    assert recent() is not None


def test_an_entry_is_made_once_for_each_key(folder):
    make = Mock(side_effect=[b"one", b"two"])
    assert [cached("bin", key, make) for key in "abab"] == [b"one", b"two"] * 2
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:999] + b"?" + data[1000:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_made_again_once(folder, damage):
    make = Mock(return_value=BINARY)
    cached("bin", "key", make)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cached("bin", "key", make) for _ in range(2)] == [BINARY] * 2
    assert make.call_count == 2


def test_a_read_only_folder_still_serves(folder):
    cached("bin", "old", lambda: BINARY)
    folder.chmod(0o555)
    assert cached("bin", "old", Mock(side_effect=AssertionError)) == BINARY
    assert cached("bin", "new", lambda: b"new") == b"new"
    folder.chmod(0o755)


def test_concurrent_writers_leave_whole_entries_and_no_litter(folder):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda i: cached("bin", i // 8, lambda: BINARY), range(160))
        assert set(results) == {BINARY}
    assert len(list(folder.iterdir())) == 20
