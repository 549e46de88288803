"""`onedpy bench`: checks and times the problems of oneDNN's benchdnn.

`batch` reads words into cases, `problem` works a case out into tensors, and `runner` runs it on
data from `fill`. `check` holds the result against `reference`, which shares no formula with the
library.
"""

import argparse
import contextlib
import random
import sys
import textwrap
from collections.abc import Callable, Sequence

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.batch import BadInput, read_cases
from onedpy.cli.bench.flags import COMMON, DRIVERS
from onedpy.cli.bench.report import Report
from onedpy.cli.bench.runner import is_timed, run_case, stream_for
from onedpy.cli.bench.workers import run_in_workers

_USAGE = "onedpy bench --matmul|--reorder [--engine=KIND] [--mode=C|P] FLAGS PROBLEM..."
_DESCRIPTION = """\
Check (--mode=C) or time (--mode=P) problems in the syntax of oneDNN's benchdnn,
from the command line or --batch=FILE. A flag applies to the problems after it,
until --reset. For example:

  onedpy bench --matmul --dt=u8:s8:f32,bf16 --attr-post-ops=,relu 64x256:256x128"""


def _flag_summary() -> str:
    groups = {"Common": list(COMMON)} | {
        driver.capitalize(): [name for name in flags if name not in COMMON]
        for driver, flags in DRIVERS.items()
    }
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
    parser.add_argument("--csv", metavar="FILE", help="also write a row for each problem to FILE")
    parser.add_argument("--quiet", action="store_true", help="print only failures and the summary")
    parser.add_argument(
        "-v", "--verbose", type=grammar.count, default=0, metavar="N", help="name each case first"
    )


def run(options: argparse.Namespace, words: Sequence[str]) -> int:
    with contextlib.ExitStack() as stack:
        try:
            cases = read_cases(words)[options.start :]
            for kind, index in {case["engine"] for case in cases}:
                stream_for(kind, index)
            table = None
            if options.csv:
                table = stack.enter_context(open(options.csv, "w", newline="", encoding="utf-8"))
        except (BadInput, od.Error, OSError) as error:
            print(f"onedpy bench: {error}", file=sys.stderr)
            return 2

        if options.sample is not None and options.sample < len(cases):
            cases = random.Random(options.seed).sample(cases, options.sample)
            cases.sort(key=lambda case: case.index)
        report = Report(len(cases), quiet=options.quiet, table=table)
        if options.jobs > 1 and not any(map(is_timed, cases)):
            for outcome in run_in_workers(cases, options.jobs):
                report.add(outcome)
        else:
            for case in cases:
                if options.verbose:
                    print(f"run: {case}", flush=True)
                report.add(run_case(case))
        return 0 if report.finish() else 1
