"""Executions, which --execution-mode may record and --cold-cache may rotate, and their times."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence

import onedpy as od
from onedpy.cli.bench.flags import Case

COLD_BYTES = 512 << 20
"""Cold arguments rotate through this much memory, which is twice the cache of an MI300."""
_MOST_COPIES = 1024
_FAST_MODE_MS = 10
_ROUND_SECONDS = 2e-3  # long enough to hide the wait that ends a round
_FEWEST_ROUNDS = 3

Arguments = Mapping[str, od.Memory | float]


class Executions:
    """Executes a primitive on each set of arguments in turn."""

    def __init__(
        self, primitive: od.Primitive, stream: od.Stream, rotation: Sequence[Arguments], case: Case
    ) -> None:
        self._primitive, self._stream, self._turns = primitive, stream, itertools.cycle(rotation)
        self._recording: od.Recording | None = None
        if case["execution-mode"] == "graph":
            with stream.capture() as self._recording:
                self._enqueue(len(rotation))

    def _enqueue(self, times: int) -> None:
        for arguments in itertools.islice(self._turns, times):
            self._primitive.execute(self._stream, arguments)

    def run(self, times: int = 1) -> None:
        """Execute at least so many times, since a recording is replayed whole, and wait."""
        self.seconds_each(times)

    def seconds_each(self, times: int) -> float:
        """Run, and return the mean time of an execution."""
        start = time.perf_counter()
        if self._recording is None:
            self._enqueue(times)
        else:
            replays = math.ceil(times / len(self._recording))
            times = replays * len(self._recording)
            for _ in range(replays):
                self._recording.replay(self._stream)
        self._stream.wait()
        return (time.perf_counter() - start) / times


def measure(
    primitive: od.Primitive, stream: od.Stream, arguments: Arguments, case: Case
) -> list[float]:
    """Seconds per execution in each round. A round is many executions and one wait."""
    rotation = _rotation(arguments, case["cold-cache"], stream.engine)
    executions = Executions(primitive, stream, rotation, case)
    if fixed := case["fix-times-per-prb"]:
        return [executions.seconds_each(fixed)]
    if case["execution-mode"] == "graph":
        # A graph of a few short kernels would take less time than its launch.
        repeats = math.ceil(_ROUND_SECONDS / executions.seconds_each(1) / len(rotation))
        executions = Executions(primitive, stream, rotation * repeats, case)
    limit_ms = _FAST_MODE_MS if case["mode"] == "F" else case["max-ms-per-prb"]
    deadline = time.perf_counter() + limit_ms / 1e3
    rounds = [executions.seconds_each(1)]
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append(executions.seconds_each(1 + int(_ROUND_SECONDS / rounds[-1])))
    return rounds[1:]


def _rotation(arguments: Arguments, which: str, engine: od.Engine) -> list[Arguments]:
    """Sets of arguments, each with its own copy of those that --cold-cache names."""
    cold = {
        memory: memory.read_bytes()
        for name, memory in arguments.items()
        if isinstance(memory, od.Memory)
        and (which == "all" or (which == "wei" and name.startswith("weights")))
    }

    def copy() -> Arguments:  # Arguments that share one memory also share its copy.
        copies = {old: od.Memory(old.desc, engine).write_bytes(data) for old, data in cold.items()}
        return {
            name: copies.get(value, value) if isinstance(value, od.Memory) else value
            for name, value in arguments.items()
        }

    size = sum(memory.desc.size for memory in cold)
    count = min(math.ceil(COLD_BYTES / size), _MOST_COPIES) if size else 1
    return [*(copy() for _ in range(count - 1)), arguments]
