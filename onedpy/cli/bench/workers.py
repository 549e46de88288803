"""Cases spread over worker processes, none of which outlives the command."""

import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait

from onedpy.cli.bench.flags import Case
from onedpy.cli.bench.runner import Outcome, Status, cost, run_case

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ONEDPY_NUM_THREADS",
)
_SORTED_AT_ONCE = 10_000
_LONGEST_WAIT_SECONDS = 3600  # the system call takes no infinite time


def run_in_workers(
    cases: Iterable[Case],
    jobs: int,
    on_start: Callable[[Case], None],
    *,
    run: Callable[[Case], Outcome] = run_case,
    timeout: float = math.inf,
) -> Generator[Outcome, None, None]:
    """Outcomes as they finish. Closing the iterator kills the workers.

    A worker has one case at a time, so a crash, a broken GPU context or a case that outlasts
    `timeout` seconds fails that case alone, and replaces one process. A case is taken from `cases`
    only when a worker is free for it.
    """
    limits = [name for name in _THREAD_LIMITS if jobs > 1 and name not in os.environ]
    os.environ.update(dict.fromkeys(limits, "1"))
    waiting = iter(cases)
    workers: list[_Worker] = []
    try:
        while True:
            busy = sum(worker.case is not None for worker in workers)
            for case in itertools.islice(waiting, jobs - busy):
                on_start(case)
                _idle_worker(workers).start(run, case)
            running = [worker for worker in workers if worker.case]
            if not running:
                return
            left = timeout - max(worker.seconds for worker in running)
            wait([worker.pipe for worker in running], min(left, _LONGEST_WAIT_SECONDS))
            for worker in running:
                if worker.pipe.poll():
                    yield worker.finish()
                elif worker.seconds >= timeout:
                    yield worker.abandon(f"it had not ended after {timeout:g} s")
    finally:
        for worker in workers:
            worker.kill()
        for name in limits:
            del os.environ[name]


def costliest_first(cases: Iterator[Case]) -> Iterator[Case]:
    """An order in which no long case starts last, while the other workers are idle."""
    while window := list(itertools.islice(cases, _SORTED_AT_ONCE)):
        yield from sorted(window, key=cost, reverse=True)


class _Worker:
    def __init__(self) -> None:
        # A forked process cannot use its parent's GPU context.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.case: Case | None = None
        self._started = 0.0
        # Ctrl-C goes to the whole process group, but only the parent should act on it. A worker
        # inherits the blocked signal. Starting the resource tracker would unblock it, so that is
        # done first.
        resource_tracker.ensure_running()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with theirs:
                self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def seconds(self) -> float:
        """How long it has had its case."""
        return time.monotonic() - self._started

    def start(self, run: Callable[[Case], Outcome], case: Case) -> None:
        self.case, self._started = case, time.monotonic()
        with contextlib.suppress(ConnectionError):  # `finish` reports the death
            self.pipe.send((run, case))

    def finish(self) -> Outcome:
        case, self.case = self.case, None
        assert case is not None
        try:
            outcome: Outcome = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            outcome = Outcome(case, Status.FAILED, f"the worker process died: {cause}")
        if outcome.engine_broken:
            self.kill()
        return outcome

    def abandon(self, reason: str) -> Outcome:
        case, self.case = self.case, None
        assert case is not None
        self.kill()
        return Outcome(case, Status.FAILED, reason, timed_out=True)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _idle_worker(workers: list[_Worker]) -> _Worker:
    """A live worker with no case. One that died between two cases is blamed on neither."""
    workers[:] = [worker for worker in workers if worker.case or worker.process.is_alive()]
    if all(worker.case for worker in workers):
        workers.append(_Worker())
    return next(worker for worker in workers if not worker.case)


def _serve(pipe: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            run, case = pipe.recv()
            pipe.send(run(case))


def _exit_with_parent() -> None:
    """Ends the worker in the middle of its case, even if the parent died of SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
