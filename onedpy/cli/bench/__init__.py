"""`onedpy bench`: checks and times the problems of oneDNN's benchdnn.

`words` reads batch files, and `batch` turns their words into `cases`. One of the `drivers` makes a
`problem` of each case, `runner` runs it, and `check` holds the result against
`onedpy.cli.reference`.
"""

import argparse
import contextlib
import itertools
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.cases import Cases
from onedpy.cli.bench.drivers import DRIVERS
from onedpy.cli.bench.flags import COMMON, SHARED, Case
from onedpy.cli.bench.report import Report
from onedpy.cli.bench.runner import is_timed, run_case, stream_for
from onedpy.cli.bench.table import Table
from onedpy.cli.bench.words import BadInput, Lists
from onedpy.cli.bench.workers import costliest_first, run_in_workers

_USAGE = "onedpy bench --DRIVER [--engine=KIND] [--mode=C|P] FLAGS PROBLEM..."
_DESCRIPTION = """\
Check (--mode=C) or time (--mode=P) problems in the syntax of oneDNN's benchdnn,
from the command line or --batch=FILE. A flag applies to the problems after it,
until --reset. For example:

  onedpy bench --matmul --dt=u8:s8:f32,bf16 --attr-post-ops=,relu 64x256:256x128"""


def _flag_summary() -> str:
    groups = {f"--{name}'s": driver.flags for name, driver in DRIVERS.items()}
    groups = {"Common": COMMON, "Every driver's": SHARED, **groups}
    lines = (f"{title} flags: --{' --'.join(names)}" for title, names in groups.items())
    return "\n\n".join(textwrap.fill(line, 80, break_on_hyphens=False) for line in lines)


def add_parser(add: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add(
        "bench",
        help="check or time benchdnn problems",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_flag_summary(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name, default, text in (
        ("--jobs", 1, "check in N worker processes; timing always runs alone"),
        ("--sample", None, "run N of the problems, chosen at random"),
        ("--seed", 0, "the seed of --sample"),
        ("--start", 0, "leave out the problems before index N"),
    ):
        parser.add_argument(name, type=grammar.count, default=default, metavar="N", help=text)
    parser.add_argument(
        "--per-driver", action="store_true", help="--sample takes N of each driver's problems"
    )
    parser.add_argument("--csv", metavar="FILE", help="also write a row for each problem to FILE")
    parser.add_argument("--quiet", action="store_true", help="print only failures and the summary")
    parser.add_argument(
        "-v", "--verbose", type=grammar.count, default=0, metavar="N", help="name each case first"
    )


def run(options: argparse.Namespace, words: Sequence[str]) -> int:
    try:
        return 0 if _run(options, words) else 1
    except BrokenPipeError:
        raise
    except (BadInput, od.Error, OSError) as error:
        print(f"onedpy bench: {error}", file=sys.stderr)
        return 2


def _run(options: argparse.Namespace, words: Sequence[str]) -> bool:
    lists = Lists()
    cases = read_cases(words, lists)
    is_parallel = options.jobs > 1
    for case in cases.representatives(options.start):
        stream_for(*case["engine"])
        is_parallel &= not is_timed(case)
    chosen, total = _choose(cases, options)

    with contextlib.ExitStack() as stack:
        table = None
        if options.csv:
            table = stack.enter_context(contextlib.closing(Table(options.csv, lists)))
        report = Report(total, quiet=options.quiet, verbose=options.verbose > 0, table=table)
        stack.callback(report.close)
        if is_parallel:
            outcomes = run_in_workers(costliest_first(chosen), options.jobs, report.announce)
            for outcome in stack.enter_context(contextlib.closing(outcomes)):
                report.add(outcome)
        else:
            for case in chosen:
                report.announce(case)
                report.add(run_case(case))
    return report.summarize()


def _choose(cases: Cases, options: argparse.Namespace) -> tuple[Iterator[Case], int | None]:
    """The cases to run, and their number if that is known without making them all."""
    indices = range(cases.total)[options.start :]
    if options.sample is None:
        chosen, total = cases.matching(indices), len(indices) if cases.is_exact else None
    else:
        parts = cases.by_driver(indices) if options.per_driver else [indices]
        sample = [c for part in parts for c in cases.sample(part, options.sample, options.seed)]
        chosen, total = iter(sample), len(sample)
    if (first := next(chosen, None)) is None:
        raise BadInput("--match, --start or --sample leaves no problem to run")
    return itertools.chain([first], chosen), total
