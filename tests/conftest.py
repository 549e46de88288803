"""Options and fixtures that parametrise the suite over engines."""

import functools
import os
import shutil
import tempfile
import textwrap
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

import onedpy as od

pytest.register_assert_rewrite("tests.support")

from tests.support import harness  # noqa: E402

KINDS = ("cpu", "cuda", "hip", "sycl")
MARKERS = (
    "engines(*kinds): the test applies to these engines only",
    "slow: starts processes, loads a model or runs thousands of cycles",
    "huge: needs gigabytes of device memory",
    "sanitize: part of the subset that runs under compute-sanitizer",
)

SKIP_REASONS_SHOWN = 6

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        action="append",
        choices=KINDS,
        help="test this engine only, and fail if it is unusable (may be repeated)",
    )
    parser.addoption(
        "--impl",
        default="",
        help="where a test tries every implementation, try those whose name contains this text",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    harness.impl_filter = config.getoption("impl")
    # xdist workers and child processes inherit the variable, so one run shares one cache.
    if "ONEDPY_CACHE_DIR" not in os.environ:
        cache = os.environ["ONEDPY_CACHE_DIR"] = tempfile.mkdtemp(prefix="onedpy-kernels-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    # JAX would take three quarters of a card's memory in each process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_generate_tests(metafunc):
    if "engine_kind" in metafunc.fixturenames:
        kinds = metafunc.config.getoption("engine") or KINDS
        metafunc.parametrize("engine_kind", kinds, scope="module")


def pytest_collection_modifyitems(items):
    def applies(item):
        marker = item.get_closest_marker("engines")
        kind = item.callspec.params.get("engine_kind") if hasattr(item, "callspec") else None
        return marker is None or kind is None or kind in marker.args

    items[:] = filter(applies, items)


def pytest_terminal_summary(terminalreporter):
    """The commonest reasons for skipping, a line each. `-rs` lists every skip."""
    skips = terminalreporter.stats.get("skipped", ())
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skips)
    shown = reasons.most_common(SKIP_REASONS_SHOWN)
    if others := len(skips) - sum(count for _, count in shown):
        shown.append((f"{len(reasons) - len(shown)} other reasons, which -rs lists", others))
    for reason, count in shown:
        terminalreporter.line(
            textwrap.shorten(f"{count} skipped: {reason}", 100, placeholder="...")
        )


@functools.cache
def _engine_or_reason(kind):
    try:
        return od.Engine(kind)
    except od.BackendError as error:
        return str(error)


@pytest.fixture(scope="module")
def engine(engine_kind, pytestconfig):
    """Each engine in turn. An unusable one is skipped, unless `--engine` asked for it."""
    found = _engine_or_reason(engine_kind)
    if isinstance(found, str):
        (pytest.fail if pytestconfig.getoption("engine") else pytest.skip)(found)
    return found


@pytest.fixture
def stream(engine):
    stream = od.Stream(engine)
    yield stream
    stream.wait()


@pytest.fixture(scope="session")
def cpu():
    return od.Engine("cpu")
