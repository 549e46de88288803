"""The problems that are checked and those that are timed, as cases for one engine."""

import re
from dataclasses import replace
from pathlib import Path

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.flags import Case
from onedpy.cli.bench.words import BadInput

LISTS = Path(__file__).parent
GRAPH_ENGINES = ("cuda", "hip")
"""These are timed in graphs, since many of their kernels take less time than a launch."""

_TIMING_MS = 200
_MOST_OPERATIONS = 20e9  # The other engines may run on one core.


def read(engine: od.Engine, match: str) -> tuple[list[Case], list[Case]]:
    """The cases to check and the cases to time, of those whose lines match."""

    def cases(name: str, *flags: str) -> list[Case]:
        words = [f"--engine={engine.kind}:{engine.index}", *flags, f"--batch={LISTS / name}"]
        return [case for case in read_cases(words) if pattern.search(str(case))]

    try:
        pattern = re.compile(grammar.regex(match).pattern, re.IGNORECASE)
    except ValueError as error:
        raise BadInput(f"--match: {error}") from None
    checked, timing = cases("checked.txt"), ["--mode=P", f"--max-ms-per-prb={_TIMING_MS}"]
    if engine.kind in GRAPH_ENGINES:
        timed = cases("timed.txt", *timing, "--execution-mode=graph")
    else:
        timed = [
            c for c in cases("timed.txt", *timing) if c.problem().operations <= _MOST_OPERATIONS
        ]
    if not (checked or timed):
        raise BadInput(f"--match={match} leaves no problem to run")
    return checked, timed


def title(case: Case) -> str:
    """The name that a case has in its list."""
    return case.shape.partition("_n")[2].strip('"')


def with_flags(case: Case, flags: dict[str, str]) -> Case:
    return replace(case, flags=case.flags | flags)


def on_implementation(case: Case, impl: str, takers: list[str]) -> Case:
    """The case on just one of the implementations that take it, whose name may be in another's."""
    longer = ",".join(other for other in takers if impl in other and other != impl)
    return with_flags(case, {"impl": impl} | ({"skip-impl": longer} if longer else {}))
