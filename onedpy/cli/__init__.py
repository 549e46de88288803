"""The `onedpy` command. It is written against the public API only."""

import argparse
from collections.abc import Sequence

from onedpy.cli import bench, info


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(prog="onedpy", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list engines, library versions and why an engine is missing")
    bench.add_parser(commands.add_parser)

    # benchdnn's flags are a state machine, so argparse leaves them alone and in order.
    options, words = parser.parse_known_args(argv)
    if options.command == "bench":
        return bench.run(options, words)
    if words:
        parser.error(f"unrecognized arguments: {' '.join(words)}")
    return info.run()
