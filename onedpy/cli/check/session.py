"""One run of `onedpy check`. Every kernel runs in a worker process, which it may crash or hang."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from onedpy.cli.bench.flags import Case
from onedpy.cli.bench.runner import Outcome, Status, is_timed, run_case, survey_case
from onedpy.cli.bench.workers import run_in_workers
from onedpy.cli.check.problems import on_implementation, title, with_flags

_MOST_HANGS = 2  # An implementation is then given up, since each hang costs the whole timeout.
_PROGRESS_LINES = 5  # for each stage, where there is no terminal to draw a bar on


class Session:
    """Its outcomes accumulate as it runs, so an interrupted session can be reported."""

    def __init__(self, jobs: int, timeout: float) -> None:
        self._jobs, self._timeout = jobs, timeout
        self._hangs: Counter[str] = Counter()
        self.checks: list[Outcome] = []
        self.timings: list[Outcome] = []
        self.failures: list[Outcome] = []
        self.skips: list[Outcome] = []
        self.started = time.monotonic()
        self.is_complete = False

    def run(self, checked: Sequence[Case], timed: Sequence[Case]) -> None:
        checks, timings = [], []
        for found in self._stage("Planning", [*checked, *timed], 1, survey_case):
            case, takers = found.case, found.takers
            if is_timed(case):
                timings += [on_implementation(case, name, takers) for name in _to_time(takers)]
            else:
                checks += [on_implementation(case, name, takers) for name in _to_check(takers)]
        for outcome in self._stage("Checking", checks, self._jobs):
            self.checks.append(outcome)
        if self._jobs > 1:  # The timing worker then finds its kernels in the disk cache.
            creations = [with_flags(case, {"mode": "I"}) for case in timings]
            created = {
                (outcome.case.index, outcome.impl)
                for outcome in self._stage("Compiling", creations, self._jobs)
                if outcome.status is Status.PASSED
            }
            timings = [case for case in timings if (case.index, case.flags["impl"]) in created]
        for outcome in self._stage("Timing", timings, 1):
            self.timings.append(outcome)
        self.is_complete = True

    def _stage(
        self, name: str, cases: Sequence[Case], jobs: int, run: Callable[[Case], Outcome] = run_case
    ) -> Iterator[Outcome]:
        outcomes = run_in_workers(
            self._unless_given_up(cases), jobs, lambda _: None, run=run, timeout=self._timeout
        )
        bar = tqdm(desc=name, total=len(cases), unit="problem", leave=False, disable=None)
        with contextlib.closing(outcomes), bar:
            for done, outcome in enumerate(outcomes, 1):
                self._note(outcome)
                bar.update()
                if bar.disable and done % -(-len(cases) // _PROGRESS_LINES) == 0:
                    print(f"{name}: {done} of {len(cases)}", file=sys.stderr)
                yield outcome

    def _unless_given_up(self, cases: Sequence[Case]) -> Iterator[Case]:
        for case in cases:
            impl = case.flags.get("impl", "")
            if self._hangs[impl] < _MOST_HANGS:
                yield case
            else:
                reason = f"{impl or 'planning'} had hung {_MOST_HANGS} times"
                self.skips.append(Outcome(case, Status.SKIPPED, reason, impl))

    def _note(self, outcome: Outcome) -> None:
        outcome.impl = outcome.case.flags.get("impl", "")  # A lost worker could not say.
        self._hangs[outcome.impl] += outcome.timed_out
        if outcome.is_failure:
            self.failures.append(outcome)
            where = f"{title(outcome.case)} {outcome.impl}".rstrip()
            tqdm.write(f"FAILED {where}: {outcome.reason}", file=sys.stderr)
        elif outcome.status is not Status.PASSED:
            self.skips.append(outcome)


def is_library(impl: str) -> bool:
    """Whether it is cuBLASLt, hipBLASLt, rocBLAS or NumPy's BLAS that does the work."""
    return "blas" in impl


def _to_check(takers: list[str]) -> list[str]:
    """The generic implementation comes last, and runs only where there is no other."""
    return takers[:-1] or takers


def _to_time(takers: list[str]) -> list[str]:
    """The engine's choice, and beside it a library's if that is ours, or ours if it is not."""
    rivals = [name for name in takers[1:-1] if is_library(name) != is_library(takers[0])]
    return takers[:1] + rivals[:1]
