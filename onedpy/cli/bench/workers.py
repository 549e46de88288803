"""--jobs: cases spread over worker processes."""

import multiprocessing
import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from onedpy.cli.bench.flags import Case
from onedpy.cli.bench.runner import Outcome, Status, cost, run_case

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ONEDPY_NUM_THREADS",
)


def _new_worker() -> ProcessPoolExecutor:
    # A forked process cannot use its parent's GPU context.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_in_workers(cases: Sequence[Case], jobs: int) -> Iterator[Outcome]:
    """Outcomes as they finish, the costliest case started first.

    Each worker is a pool of its own, so that a crash or a broken GPU context fails one case and
    replaces one process.
    """
    limits = [name for name in _THREAD_LIMITS if name not in os.environ]
    os.environ.update(dict.fromkeys(limits, "1"))
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(_new_worker())

    def run(case: Case) -> Outcome:
        worker = idle.get()
        try:
            outcome = worker.submit(run_case, case).result()
        except BrokenProcessPool:
            outcome = Outcome(case, Status.FAILED, "the worker process died", engine_broken=True)
        if outcome.engine_broken:
            worker.shutdown()
            worker = _new_worker()
        idle.put(worker)
        return outcome

    threads = ThreadPoolExecutor(jobs)
    try:
        futures = [threads.submit(run, case) for case in sorted(cases, key=cost, reverse=True)]
        for future in as_completed(futures):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().shutdown()
        for name in limits:
            del os.environ[name]
