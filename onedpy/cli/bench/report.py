"""What a run prints: a line for each case, CSV rows and benchdnn's summary."""

import csv
import re
import shutil
import statistics
from collections import Counter
from typing import TextIO

from tqdm import tqdm

from onedpy.cli.bench import template
from onedpy.cli.bench.runner import Outcome, Status

_CSV_COLUMNS = ("index", "origin", "status", "impl", "min_ms", "mean_ms", "tops", "gbps", "reason")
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
        "driver": case.driver,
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
    def __init__(self, total: int, *, quiet: bool, table: TextIO | None) -> None:
        self._outcomes: list[Outcome] = []
        self._quiet = quiet
        self._template = ""
        # tqdm's own measure hides the bar on a terminal that reports no size.
        columns, rows = shutil.get_terminal_size()
        self._bar = tqdm(
            total=total, unit="problem", leave=False, disable=None, ncols=columns - 1, nrows=rows
        )
        self._table = csv.writer(table) if table else None
        if self._table:
            self._table.writerow([*_CSV_COLUMNS, "problem"])

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        if outcome.is_failure or not self._quiet:
            self._print(_line(outcome))
        figures = [""] * 4
        if rounds := outcome.rounds:
            times = {"-": min(rounds), "0": statistics.fmean(rounds), "+": max(rounds)}
            fields = {key: _perf_fields(outcome, seconds) for key, seconds in times.items()}
            if self._template != outcome.case["perf-template"]:
                self._template = outcome.case["perf-template"]
                self._print(f"Output template: {self._template}")
            self._print(template.render(self._template, fields))
            figures = template.render("%-time% %0time% %-Tflops% %-Gbw%", fields).split()
        if self._table:
            case = outcome.case
            head = [case.index, case.origin, outcome.status.name, outcome.impl]
            self._table.writerow([*head, *figures, outcome.reason, case])
        self._bar.update()

    def _print(self, line: str) -> None:
        with self._bar.external_write_mode():
            print(line, flush=True)

    def finish(self) -> bool:
        """Print the summary, and return whether the run succeeded."""
        self._bar.close()
        outcomes = sorted(self._outcomes, key=lambda outcome: outcome.case.index)
        failures = [outcome for outcome in outcomes if outcome.is_failure]
        if failures and not self._quiet and len(outcomes) > _FAILURES_REPEATED:
            print(f"\nThe first failures of {len(failures)}:")
            print(*map(_line, failures[:_FAILURES_REPEATED]), sep="\n")
        impls = Counter(outcome.impl for outcome in outcomes if outcome.impl)
        missing = Counter(
            outcome.reason.partition("\n")[0]
            for outcome in outcomes
            if outcome.status is Status.UNIMPLEMENTED
        )
        for title, tally in (("Implementations", impls), ("Not implemented", missing)):
            if tally:
                print(f"{title}: " + "; ".join(f"{name} ({n})" for name, n in tally.most_common()))
        counts = Counter(outcome.status for outcome in outcomes)
        print(f"tests:{len(outcomes)}", *(f"{status.value}:{counts[status]}" for status in Status))
        return not failures
