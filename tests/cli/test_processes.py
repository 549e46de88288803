"""--jobs, and what is left when the command or one of its workers is killed."""

import contextlib
import csv
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.workers import costliest_first, run_in_workers

pytestmark = pytest.mark.slow

# With two jobs, one worker takes the largest problem and never ends it. The other does the rest.
ENDLESS = f"--reorder --impl=ref --repeats-per-prb=1 2x2 3x3 --repeats-per-prb={10**12} 9x9"


@pytest.fixture
def command():
    """Starts the command in a process group of its own, which ends with the test."""
    started = []

    def command(line):
        process = subprocess.Popen(
            [sys.executable, "-m", "onedpy", "bench", *line.split()],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        started.append(process)
        return process

    yield command
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_workers_run_name_and_count_every_case(command):
    process = command("--matmul --impl=ref --jobs=2 --quiet -v1 --dt=f32,s8,bf16 8x8:8x8 8x8:9x8")
    out, err = process.communicate(timeout=120)
    assert (process.returncode, err) == (1, "")
    assert "tests:6 passed:3 " in out
    assert (out.count("run: "), out.count("__REPRO")) == (6, 3)


@pytest.mark.parametrize(
    ("jobs", "send", "number", "status"),
    [
        (1, os.kill, signal.SIGTERM, -signal.SIGTERM),
        (2, os.kill, signal.SIGTERM, -signal.SIGTERM),
        (2, os.kill, signal.SIGKILL, -signal.SIGKILL),
        (2, os.killpg, signal.SIGINT, 130),
    ],
    ids=["alone", "terminated", "killed", "ctrl-c"],
)
def test_a_signal_leaves_every_row_and_no_worker(command, tmp_path, jobs, send, number, status):
    process = command(f"--jobs={jobs} --csv={tmp_path}/t.csv {ENDLESS}")
    assert all(":PASSED" in process.stdout.readline() for _ in range(2))
    send(process.pid, number)
    _, err = process.communicate(timeout=30)  # the pipes stay open while any worker lives
    assert (process.returncode, err) == (status, "")
    with open(tmp_path / "t.csv", newline="") as file:
        assert sorted(row["index"] for row in csv.DictReader(file)) == ["0", "1"]


class Fatal:
    """Kills the process that unpickles it."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


def test_a_dead_worker_fails_only_the_case_that_it_was_running():
    cases = list(read_cases(["--reorder", "--impl=ref", "99x99", "9x9", "3x3"]))
    vars(cases[0])["payload"] = Fatal()
    others = set(multiprocessing.active_children())

    def kill_the_idle_worker(_):
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
            worker.join()

    outcomes = list(run_in_workers(cases, 1, kill_the_idle_worker))
    assert [(outcome.case.shape, outcome.status.name) for outcome in outcomes] == [
        ("99x99", "FAILED"),
        ("9x9", "PASSED"),
        ("3x3", "PASSED"),
    ]
    assert signal.strsignal(signal.SIGKILL) in outcomes[0].reason


def test_an_abandoned_run_kills_its_busy_workers():
    others = set(multiprocessing.active_children())
    cases = costliest_first(iter(read_cases(ENDLESS.split())))
    outcomes = run_in_workers(cases, 2, lambda _: None)
    next(outcomes)
    assert len(set(multiprocessing.active_children()) - others) == 2
    outcomes.close()
    assert set(multiprocessing.active_children()) <= others


def test_a_worker_that_hangs_is_killed_and_replaced():
    others = set(multiprocessing.active_children())
    cases = read_cases(f"--reorder --impl=ref --repeats-per-prb={10**12} 2x2 3x3".split())
    reasons = []
    for outcome in run_in_workers(cases, 1, lambda _: None, timeout=0.5):
        assert outcome.is_failure and outcome.timed_out
        assert set(multiprocessing.active_children()) <= others
        reasons.append(outcome.reason)
    assert reasons == ["it had not ended after 0.5 s"] * 2
