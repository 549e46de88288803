"""The `onedpy` command. It is written against the public API only."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from onedpy.cli import bench, check, info, quantize


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(prog="onedpy", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "info", help="list engines, their kernels and versions, and what is missing"
    )
    check.add_parser(commands.add_parser)
    bench.add_parser(commands.add_parser)
    quantize.add_parser(commands.add_parser)

    # benchdnn's flags are a state machine, so argparse leaves them alone and in order.
    options, words = parser.parse_known_args(argv)
    if words and options.command != "bench":
        parser.error(f"unrecognized arguments: {' '.join(words)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "check":
            return check.run(options)
        if options.command == "quantize":
            return quantize.run(options)
        return bench.run(options, words) if options.command == "bench" else info.run()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `onedpy bench ... | head`; the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
