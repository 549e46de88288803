"""One case, from its flags to its outcome."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import onedpy as od
from onedpy.cli.bench import timing
from onedpy.cli.bench.check import Mismatch, check, poison
from onedpy.cli.bench.describe import describe
from onedpy.cli.bench.fill import Values
from onedpy.cli.bench.flags import Case
from onedpy.cli.bench.grammar import LeftOut, Skip, Unsupported
from onedpy.cli.bench.problem import Problem

_HOST_BYTES_PER_ELEMENT = 32  # the data, its float64 copy and the reference's temporaries


class Status(Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    MISTRUSTED = "mistrusted"
    UNIMPLEMENTED = "unimplemented"
    INVALID_ARGUMENTS = "invalid_arguments"
    FAILED = "failed"
    LISTED = "listed"


@dataclass
class Outcome:
    case: Case
    status: Status = Status.PASSED
    reason: str = ""
    impl: str = ""
    takers: list[str] = field(default_factory=list)  # every implementation, from `survey_case`
    seconds: float = 0.0  # of the whole case, with its check
    create_seconds: float = 0.0
    rounds: list[float] = field(default_factory=list)  # seconds per execution
    operations: int = 0
    bytes_moved: int = 0
    engine_broken: bool = False
    timed_out: bool = False
    is_left_out: bool = False  # unimplemented on purpose

    @property
    def is_failure(self) -> bool:
        if self.status is Status.UNIMPLEMENTED:
            return not self.is_left_out
        return self.status in (Status.FAILED, Status.INVALID_ARGUMENTS)


@functools.cache
def stream_for(kind: str, index: int) -> od.Stream:
    if kind == "gpu":
        kinds = [engine.kind for engine in od.engines() if engine.kind != "cpu"]
        if not kinds:
            raise od.BackendError("--engine=gpu: no engine but cpu is usable; see `onedpy info`")
        kind = kinds[0]
    return od.Stream(od.Engine(kind, index))


def is_timed(case: Case) -> bool:
    return not set(case.flags.get("mode", "").upper()).isdisjoint("PF")


def cost(case: Case) -> int:
    """A number that grows with the time that checking a case takes."""
    try:
        problem = case.problem()
    except Exception:  # `run_case` meets the same error, and reports it as this case's
        return 0
    spans = (
        max(n * stride for n, stride in zip(tensor.dims, tensor.strides, strict=False))
        for tensor in problem.tensors.values()
        if tensor.strides
    )
    return problem.elements + 4 * problem.tensors["dst"].elements + sum(spans) // 4


def run_case(case: Case) -> Outcome:
    return _attempt(_run, case)


def survey_case(case: Case) -> Outcome:
    """Find the implementations that take a case, best first. Nothing is compiled or run."""
    return _attempt(_survey, case)


def _attempt(action: Callable[[Case, Outcome], None], case: Case) -> Outcome:
    outcome = Outcome(case)
    start = time.perf_counter()
    try:
        action(case, outcome)
    except Skip as reason:
        outcome.status, outcome.reason = Status.SKIPPED, str(reason)
    except (Unsupported, od.Unimplemented) as reason:
        outcome.status, outcome.reason = Status.UNIMPLEMENTED, str(reason)
        outcome.is_left_out = isinstance(reason, LeftOut)
    except od.InvalidArgument as reason:
        outcome.status, outcome.reason = Status.INVALID_ARGUMENTS, str(reason)
    except Mismatch as reason:
        outcome.status, outcome.reason = Status.FAILED, str(reason)
    except Exception as error:  # one case's crash is that case's failure
        outcome.status, outcome.reason = Status.FAILED, f"{type(error).__name__}: {error}"
        outcome.engine_broken = isinstance(error, od.BackendError)
    outcome.seconds = time.perf_counter() - start
    return outcome


def _survey(case: Case, outcome: Outcome) -> None:
    pd: od.PrimitiveDesc | None = describe(case.problem(), stream_for(*case["engine"]).engine)
    while pd is not None:
        outcome.takers.append(pd.impl)
        pd = pd.next_impl()


def _run(case: Case, outcome: Outcome) -> None:
    mode = case["mode"]
    if mode == "L":
        outcome.status = Status.LISTED
        return
    problem = case.problem()
    stream = stream_for(*case["engine"])
    start = time.perf_counter()
    pd = choose_implementation(describe(problem, stream.engine), case)
    outcome.impl = pd.impl
    primitive = pd.create()
    outcome.create_seconds = time.perf_counter() - start
    if mode == "I":
        return

    descs = _descs(problem, pd)
    if case["mem-check"] and not _fits_the_host(problem, descs):
        raise Skip("not enough host memory")
    inputs = problem.inputs(dense="C" not in mode)
    memories = _memories(problem, descs, stream.engine, inputs)
    arguments = _arguments(problem, memories, inputs)

    execute = timing.Executions(primitive, stream, [arguments], case).run
    outputs = {name: memories[name] for name in problem.outputs}
    for _ in range(max(case["repeats-per-prb"], 1)):
        for name, memory in outputs.items():
            poison(memory)
            if name in inputs:
                memory.write(inputs[name].stored)
        if "C" not in mode:
            execute()
        elif not check(problem, inputs, outputs, execute):
            outcome.status, outcome.reason = Status.MISTRUSTED, "nearly every result is zero"
    if is_timed(case):
        outcome.rounds = timing.measure(primitive, stream, arguments, case)
        outcome.operations = problem.operations
        bits = sum(tensor.elements * tensor.format.bits for tensor in problem.tensors.values())
        dst = problem.tensors["dst"]
        outcome.bytes_moved = (bits + problem.reads_dst * dst.elements * dst.format.bits) // 8


def choose_implementation(pd: od.PrimitiveDesc, case: Case) -> od.PrimitiveDesc:
    """Apply --impl and --skip-impl, in which `ref` is the last implementation of the list."""
    wanted = case["global-impl"] or case["impl"]
    unwanted = case["global-skip-impl"] or case["skip-impl"]
    device = "cpu" if case["engine"][0] == "cpu" else "gpu"
    refuses_ref = case["check-ref-impl"] in ("true", "1", device) and "ref" not in wanted
    if not (wanted or unwanted or refuses_ref):
        return pd

    chosen = None
    candidate: od.PrimitiveDesc | None = pd
    while candidate is not None:
        following = candidate.next_impl()
        is_ref = following is None
        if not wanted or _is_named(candidate, is_ref, wanted):
            chosen, chose_ref = candidate, is_ref  # kept if it is the last one left
            if not _is_named(candidate, is_ref, unwanted):
                break
        candidate = following
    if chosen is None:
        raise Skip(f"no implementation of this problem matches --impl={','.join(wanted)}")
    if refuses_ref and chose_ref:
        raise Mismatch(f"--check-ref-impl: only {chosen.impl} takes this problem")
    return chosen


def _is_named(pd: od.PrimitiveDesc, is_ref: bool, names: list[str]) -> bool:
    return any(is_ref if name == "ref" else name in pd.impl for name in names)


def _descs(problem: Problem, pd: od.PrimitiveDesc) -> dict[str, od.MemoryDesc]:
    descs = {
        name: pd.desc(name) if tensor.is_any else tensor.desc()
        for name, tensor in problem.tensors.items()
    }
    if problem.case["attr-scratchpad"] == "user":
        actual = {name: descs[name] for name in problem.main_tensors}
        descs["scratchpad"] = pd.desc("scratchpad", **actual)
    return descs


def _fits_the_host(problem: Problem, descs: dict[str, od.MemoryDesc]) -> bool:
    """Strides can spread a few elements over gigabytes. The host copies one tensor at a time."""
    sizes = [desc.size for desc in descs.values()]
    needed = problem.elements * _HOST_BYTES_PER_ELEMENT + sum(sizes) + max(sizes)
    return needed <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _memories(
    problem: Problem, descs: dict[str, od.MemoryDesc], engine: od.Engine, inputs: dict[str, Values]
) -> dict[str, od.Memory]:
    aliases = problem.dst_aliases
    memories = {name: od.Memory(descs[name], engine) for name in descs if name not in aliases}
    for name, values in inputs.items():
        if name not in ("dst", *aliases):  # dst is written before each execution
            memories[name].write(values.stored)
    memories |= dict.fromkeys(aliases, memories["dst"])
    if "scratchpad" in memories:
        poison(memories["scratchpad"])
    return memories


def _arguments(
    problem: Problem, memories: dict[str, od.Memory], inputs: dict[str, Values]
) -> dict[str, od.Memory | float]:
    arguments: dict[str, od.Memory | float] = dict(memories)
    for name, parameter in problem.parameters.items():
        if parameter.on_host:
            value = inputs[name].numbers.item()
            arguments[name] = int(value) if name.endswith("zero_points") else value
    return arguments
