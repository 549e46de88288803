"""What a run prints: a line and a CSV row for each case, and benchdnn's summary."""

import bisect
import re
import shutil
import statistics
from collections import Counter

from tqdm import tqdm

from onedpy.cli.bench import template
from onedpy.cli.bench.flags import Case
from onedpy.cli.bench.runner import Outcome, Status
from onedpy.cli.bench.table import Table

_FIGURES = "%-time% %0time% %-Tflops% %-Gbw%"
_FAILURES_REPEATED = 10


def _line(outcome: Outcome) -> str:
    case = outcome.case
    reason = " ".join(outcome.reason.split())
    if outcome.is_failure:
        reason = f"{case.origin}: {reason}"
    notes = "".join(f" ({note})" for note in (reason, outcome.impl) if note)
    return (
        f"{case.index}:{outcome.status.name}{notes} ({outcome.seconds * 1e3:.0f} ms) "
        f"__REPRO: {case}"
    )


def _perf_fields(outcome: Outcome, seconds: float) -> template.Fields:
    case = outcome.case
    return {
        "idx": str(case.index),
        "driver": case.driver.name,
        "engine": outcome.impl.partition(":")[0],
        "impl": outcome.impl,
        "name": re.sub(r"^[^n]*n?", "", case.shape),
        "desc": case.shape,
        "prb": str(case),
        "time": seconds * 1e3,
        "ctime": outcome.create_seconds * 1e3,
        "ops": outcome.operations,
        "flops": outcome.operations / seconds,
        "iobytes": outcome.bytes_moved,
        "bw": outcome.bytes_moved / seconds,
    }


class Report:
    """A report keeps counts, not outcomes, so a run of any length takes the same memory."""

    def __init__(
        self, total: int | None, *, quiet: bool, verbose: bool, table: Table | None
    ) -> None:
        self._quiet, self._verbose, self._table = quiet, verbose, table
        self._statuses: Counter[Status] = Counter()
        self._impls: Counter[str] = Counter()
        self._missing: Counter[str] = Counter()
        self._skips: Counter[str] = Counter()
        self._failures = 0
        self._first_failures: list[Outcome] = []
        self._template = ""
        # tqdm's own measure hides the bar on a terminal that reports no size.
        columns, rows = shutil.get_terminal_size()
        self._bar = tqdm(
            total=total, unit="problem", leave=False, disable=None, ncols=columns - 1, nrows=rows
        )

    def announce(self, case: Case) -> None:
        if self._verbose:
            self._print(f"run: {case}")

    def add(self, outcome: Outcome) -> None:
        self._count(outcome)
        case, fields = outcome.case, None
        if rounds := outcome.rounds:
            times = {"-": min(rounds), "0": statistics.fmean(rounds), "+": max(rounds)}
            fields = {key: _perf_fields(outcome, seconds) for key, seconds in times.items()}
        if self._table:  # the row comes first, so that every printed case has one
            figures = template.render(_FIGURES, fields).split() if fields else [""] * 4
            head = [case.index, case.origin, outcome.status.name, outcome.impl]
            self._table.add([*head, *figures, outcome.reason, case])
        if outcome.is_failure or not self._quiet:
            self._print(_line(outcome))
        if fields:
            if self._template != case["perf-template"]:
                self._template = case["perf-template"]
                self._print(f"Output template: {self._template}")
            self._print(template.render(self._template, fields))
        self._bar.update()

    def _count(self, outcome: Outcome) -> None:
        self._statuses[outcome.status] += 1
        if outcome.impl:
            self._impls[outcome.impl] += 1
        if outcome.status is Status.UNIMPLEMENTED:
            self._missing[outcome.reason.partition("\n")[0]] += 1
        if outcome.status is Status.SKIPPED:
            self._skips[outcome.reason] += 1
        if outcome.is_failure:
            self._failures += 1
            bisect.insort(self._first_failures, outcome, key=lambda failure: failure.case.index)
            del self._first_failures[_FAILURES_REPEATED:]

    def _print(self, line: str) -> None:
        with self._bar.external_write_mode():
            print(line, flush=True)

    def close(self) -> None:
        self._bar.close()

    def summarize(self) -> bool:
        """Print the summary, and return whether the run succeeded."""
        total = self._statuses.total()
        if self._failures and not self._quiet and total > _FAILURES_REPEATED:
            print(f"\nThe first failures of {self._failures}:")
            print(*map(_line, self._first_failures), sep="\n")
        tallies = {"Implementations": self._impls, "Skipped": self._skips}
        for title, tally in (tallies | {"Not implemented": self._missing}).items():
            if tally:
                ranked = sorted(tally.items(), key=lambda item: (-item[1], item[0]))
                print(f"{title}: " + "; ".join(f"{name} ({n})" for name, n in ranked))
        counts = (f"{status.value}:{self._statuses[status]}" for status in Status)
        print(f"tests:{total}", *counts, flush=True)
        return not self._failures
