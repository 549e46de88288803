"""`onedpy check`: checks and times one engine in a few minutes, and writes a report.

`checked.txt` and `timed.txt` list the problems. `session` runs them in `onedpy bench`'s workers,
`report` writes Markdown, and `privacy` keeps names and paths out of that.
"""

import argparse
import contextlib
import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.runner import stream_for
from onedpy.cli.bench.words import BadInput
from onedpy.cli.check import problems, report
from onedpy.cli.check.session import Session

_DESCRIPTION = """Check an engine's kernels against a float64 reference, time them at a model's
sizes, and write a report in Markdown that is fit to attach to a bug report."""
_MOST_JOBS = 4  # each has a context on the card, and a few GB of the host's memory at most
_TIMEOUT_SECONDS = 90


def add_parser(add: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add(
        "check",
        help="check and time one engine, and write a report",
        description=_DESCRIPTION,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--engine",
        type=grammar.engine,
        metavar="KIND[:INDEX]",
        help="cuda, hip, sycl or cpu (default: the first usable of cuda, hip and cpu)",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="a file that does not exist yet (default: onedpy-check.md, numbered if need be)",
    )
    parser.add_argument(
        "--match", default="", metavar="REGEX", help="run only the problems whose lines match"
    )
    parser.add_argument(
        "--jobs",
        type=positive,
        default=min(os.cpu_count() or 1, _MOST_JOBS),
        metavar="N",
        help="compile and check in N processes (default: %(default)s); timing always runs alone",
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="fail a problem that takes longer, with its compilation (default: %(default)s)",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"it must be a whole number above 0, not {text!r}")
    return int(text)


def run(options: argparse.Namespace) -> int:
    try:
        return 0 if _run(options) else 1
    except BrokenPipeError:
        raise
    except (BadInput, od.Error, OSError) as error:
        print(f"onedpy check: {error}", file=sys.stderr)
        return 2


def _run(options: argparse.Namespace) -> bool:
    engine = stream_for(*options.engine).engine if options.engine else od.Engine()
    checked, timed = problems.read(engine, options.match)
    session, head = Session(options.jobs, options.timeout), report.describe(engine)
    if options.match:
        head["Only the problems that match"] = f"`{options.match}`"
    path = _reserve(options.output)
    try:
        with _interrupted_by(signal.SIGTERM, signal.SIGHUP):
            session.run(checked, timed)
    finally:  # After an interruption, the report has what had finished.
        text = report.render(head, session)
        path.write_text(text, encoding="utf-8")
        print(f"{text}\nThe report is in {path}")
    return not session.failures


@contextlib.contextmanager
def _interrupted_by(*signals: signal.Signals) -> Iterator[None]:
    """A scheduler's limit or a lost terminal acts as Ctrl-C does, unless `nohup` ignores it."""
    fatal = [number for number in signals if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _reserve(wanted: Path | None) -> Path:
    """Make the report's file now, so that a path which cannot be written wastes no run."""
    numbered = (Path(f"onedpy-check-{number}.md") for number in itertools.count(2))
    for path in [wanted] if wanted else itertools.chain([Path("onedpy-check.md")], numbered):
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        except OSError as error:
            raise BadInput(f"{path} cannot be written: {error.strerror}") from None
        return path
    raise BadInput(f"{wanted} exists: remove it, or give another --output")
