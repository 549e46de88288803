"""A session as Markdown. Only `anonymous` text from drivers, libraries and errors goes into it."""

import itertools
import platform
import statistics
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence

import onedpy as od
from onedpy.cli.bench.runner import Outcome, Status
from onedpy.cli.bench.timing import COLD_BYTES
from onedpy.cli.check.privacy import anonymous
from onedpy.cli.check.problems import title
from onedpy.cli.check.session import Session

_LONGEST_REASON = 2000  # a compiler's log may have no end


def describe(engine: od.Engine) -> dict[str, str]:
    """The facts at the head of a report."""
    return {
        "Engine": f"{engine.kind}:{engine.index}",
        "Device": engine.name,
        "Kernels": engine.kernel_family,
        "onedpy": od.__version__,
        "Python": platform.python_version(),
        "System": f"{platform.system()} {platform.machine()}",
        "Host threads": str(od.get_num_threads()),
        **{name: anonymous(version) for name, version in engine.versions().items()},
    }


def render(head: dict[str, str], session: Session) -> str:
    sections = (
        [f"# onedpy check: {head['Device']}", _verdict(session), _table(("", ""), head.items())],
        _failures(session.failures),
        _checks(session.checks),
        _timings(session.timings),
        _skips(session.skips),
    )
    return "\n\n".join(itertools.chain(*sections)) + "\n"


def _verdict(session: Session) -> str:
    word = "FAILED" if session.failures else "PASSED" if session.is_complete else "INCOMPLETE"
    passed = sum(outcome.status is Status.PASSED for outcome in session.checks)
    timed = sum(bool(outcome.rounds) for outcome in session.timings)
    return (
        f"**{word}**: {passed} passed, {len(session.failures)} failed, {timed} timed and "
        f"{len(session.skips)} skipped, in {time.monotonic() - session.started:.0f} s."
        + " The run was interrupted."
        * (not session.is_complete)
    )


def _failures(outcomes: Sequence[Outcome]) -> Iterator[str]:
    if outcomes:
        yield "## Failures"
    for outcome in outcomes:
        yield f"### {title(outcome.case)}, {outcome.impl or 'while choosing an implementation'}"
        yield textwrap.indent(anonymous(outcome.reason)[:_LONGEST_REASON], "    ")
        yield f"```sh\nonedpy bench {outcome.case}\n```"


def _checks(outcomes: Sequence[Outcome]) -> Iterator[str]:
    def row(group: list[Outcome]) -> Sequence[str]:
        passed = (_name(outcome) for outcome in group if outcome.status is Status.PASSED)
        failed = (f"**{_name(outcome)}**" for outcome in group if outcome.is_failure)
        return *_problem(group[0]), ", ".join(sorted(passed)), ", ".join(sorted(failed))

    if outcomes:
        yield "## Results against the float64 reference"
        yield "Each implementation that takes a problem counts once."
        yield _table(("Problem", "Shape", "Passed", "Failed"), map(row, _by_problem(outcomes)))


def _timings(outcomes: Sequence[Outcome]) -> Iterator[str]:
    def row(group: list[Outcome]) -> Sequence[str]:
        first, *others = group
        rates = ["", ""]
        if first.rounds:
            per_second = 1 / statistics.median(first.rounds)
            amounts = first.bytes_moved / 1e9, first.operations / 1e12
            rates = [_figure(amount * per_second) if amount else "" for amount in amounts]
        cache = "warm" if first.case["cold-cache"] == "none" else "cold"
        beside = (_name(others[0]), _time(others[0])) if others else ("", "")
        return *_problem(first), cache, _name(first), _time(first), *rates, *beside

    if not outcomes:
        return
    in_graphs = outcomes[0].case["execution-mode"] == "graph"
    launches = "in a graph, without" if in_graphs else "one after another, with"
    yield "## Times"
    yield (
        f"Each is a median over executions {launches} the host's time to launch them. Cold weights "
        f"or inputs rotate through {COLD_BYTES >> 20} MiB, to miss the caches, and warm ones may "
        "stay in them. The rival is a vendor's library, or our own kernel where a library ran."
    )
    columns = "Problem", "Shape", "Cache", "Ran on", "µs", "GB/s", "TFLOP/s", "Rival", "µs"
    yield _table(columns, map(row, _by_problem(outcomes)))


def _skips(outcomes: Sequence[Outcome]) -> Iterator[str]:
    if outcomes:
        yield "## Skipped"
        rows = ((*_problem(each), _name(each), anonymous(each.reason)) for each in outcomes)
        yield _table(("Problem", "Shape", "Implementation", "Why"), rows)


def _by_problem(outcomes: Sequence[Outcome]) -> Iterator[list[Outcome]]:
    ordered = sorted(outcomes, key=lambda outcome: outcome.case.index)
    return (list(group) for _, group in itertools.groupby(ordered, lambda each: each.case.index))


def _problem(outcome: Outcome) -> tuple[str, str]:
    return title(outcome.case), f"`{outcome.case.shape.partition('_n')[0]}`"


def _name(outcome: Outcome) -> str:
    return outcome.impl.partition(":")[2]


def _time(outcome: Outcome) -> str:
    if outcome.rounds:
        return _figure(statistics.median(outcome.rounds) * 1e6)
    return "**failed**" if outcome.is_failure else "skipped"


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in cells)} |"

    return "\n".join([line(columns), "|---" * len(columns) + "|", *map(line, rows)])
