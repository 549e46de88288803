"""`create(tune=True)`: time every candidate on random data, and remember the fastest right one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onedpy.errors import BackendError
from onedpy.execution.implementation import Decline, max_workspace
from onedpy.execution.primitive import Primitive
from onedpy.execution.resolved import ResolvedOperation, candidates
from onedpy.execution.stream import Stream
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import Array, DataType, convert
from onedpy.memory.memory import Memory
from onedpy.runtime.cache import cached
from onedpy.runtime.engine import Engine

ROUNDS = 3
ROUND_SECONDS = 0.004
MAX_REPEATS = 256
HOPELESS = 4.0
"""A candidate that is this many times slower than the best is not timed further."""
COLD_BYTES = 128 << 20
"""Weights rotate through this much memory: in a model they do not wait in a cache."""
MAX_COPIES = 32
POOL = 1_000_003
"""Random values are repeated with this period, a prime, so that no two rows are alike."""
ROW_LISTS = {"src_rows": "src", "dst_rows": "src_rows"}
"""The arguments that name rows, and those whose rows they name. Otherwise they are src's."""
SUM_TOLERANCE = 2.0**-7
"""On top of dst's own rounding: sums may be ordered differently, and weights rounded to bf16."""


def tuned(engine: Engine, default: ResolvedOperation, wanted: str) -> ResolvedOperation:
    """The fastest candidate with `default`'s descriptors, among those whose name has `wanted`."""
    entries = {f"{r.name} {r.implementation.variant}": r for r in contenders(default, wanted)}
    if len(entries) == 1:
        return default
    attr = default.operation.attr
    key = (engine.name, engine.versions(), default.descs, attr, list(entries), max_workspace())
    return entries[cached("tuned", key, lambda: _race(engine, entries).encode()).decode()]


def contenders(default: ResolvedOperation, wanted: str = "") -> Iterator[ResolvedOperation]:
    """The candidates that the tuner times, starting with `default`."""
    yield default
    operation, own = default.operation, default.implementation
    # A choice made at one M would change a row's bits between primitives for different Ms.
    if operation.attr.batch_invariant or not default.nominal.steps:
        return
    if default.nominal_descs["dst"].overlaps_itself:  # Fixed strides leave room only for less.
        return
    every = candidates(default.device, operation, wanted, {}, default.descs)
    others = [r.implementation for r in every if type(r.implementation) is not type(own)]
    for implementation in (own, *(other for other in others if not other.is_generic)):
        variants = [] if implementation is own else [implementation]
        with contextlib.suppress(Decline):
            variants += implementation.variants(default.nominal_problem)
        for variant in variants:
            with contextlib.suppress(Decline):
                resolved = ResolvedOperation(operation, variant, default.descs, default.specialists)
                if _fits_scratchpad(resolved, default):
                    yield resolved


def _fits_scratchpad(resolved: ResolvedOperation, default: ResolvedOperation) -> bool:
    """A user's scratchpad is sized by the untuned descriptor, for every shape that may come."""
    if default.operation.attr.scratchpad != "user":
        return True
    return not default.is_runtime and resolved.nominal.scratch.size <= default.nominal.scratch.size


def _race(engine: Engine, entries: Mapping[str, ResolvedOperation]) -> str:
    engine.device.require_may_block("call create(tune=True) before it")
    default = next(iter(entries.values()))
    with ThreadPoolExecutor() as pool:  # compiling takes far longer than timing does
        list(pool.map(lambda resolved: resolved.prepare(), entries.values()))
    stream, rng = Stream(engine), np.random.default_rng(0)
    args = {name: _sample(engine, default, name, rng) for name in default.nominal_descs}
    if default.operation.attr.scratchpad == "user":
        args["scratchpad"] = Memory(MemoryDesc([default.nominal.scratch.size], "u8"), engine)
    blanks = {name: args[name].read_bytes() for name in default.operation.outputs}
    rotation = _rotation(engine, args)

    def results(primitive: Primitive) -> list[Array]:
        for name, blank in blanks.items():
            args[name].write_bytes(blank)
        primitive.execute(stream, args)
        return [args[name].numpy() for name in blanks]

    expected = results(Primitive(engine, default))
    seconds: dict[str, float] = {}
    for name, resolved in entries.items():
        primitive = Primitive(engine, resolved)
        with contextlib.suppress(*(() if resolved is default else (BackendError,))):
            if all(map(_agrees, results(primitive), expected)):
                best = min(seconds.values(), default=np.inf)
                seconds[name] = _time(primitive, stream, rotation, best)
    return min(seconds, key=seconds.__getitem__)


def _sample(
    engine: Engine, resolved: ResolvedOperation, name: str, rng: np.random.Generator
) -> Memory:
    descs = resolved.nominal_descs
    desc = descs[name]
    if name == "offsets":
        rows, experts = descs.get("src_rows", descs["src"]).dims[0], desc.dims[0]
        return Memory(desc, engine).write(np.arange(1, experts + 1) * rows // experts)
    if name in ROW_LISTS:
        rows = descs.get(ROW_LISTS[name], descs["src"]).dims[0]
        return Memory(desc, engine).write(rng.integers(max(rows, 1), size=desc.dims))
    count, dtype = min(desc.span, POOL), desc.dtype
    if name.endswith("_scales"):
        pool = rng.uniform(0.5, 1.0, count) * (1 if name == "dst_scales" else 2.0**-5)
    elif dtype.is_integer:
        pool = rng.uniform(max(dtype.min, -128), min(dtype.max, 255), count)
    else:
        pool = rng.standard_normal(count)
    values = np.resize(convert(pool, dtype), desc.span if desc.overlaps_itself else desc.dims)
    # Elements that share places are written as the flat run that they come from.
    memory = Memory(MemoryDesc([desc.span], dtype) if desc.overlaps_itself else desc, engine)
    return Memory(desc, engine, memory.write(values))


def _rotation(engine: Engine, args: dict[str, Memory]) -> list[dict[str, Memory]]:
    if "weights" not in args:
        return [args]
    desc, data = args["weights"].desc, args["weights"].read_bytes()
    copies = range(min(COLD_BYTES // max(desc.size, 1), MAX_COPIES))
    return [args, *(args | {"weights": Memory(desc, engine).write_bytes(data)} for _ in copies)]


def _agrees(result: Array, expected: Array) -> bool:
    """Whether two outputs are as near as rounding allows, and are finite in the same places."""
    dtype = DataType.of(expected.dtype)
    tolerance = SUM_TOLERANCE + (0.0 if dtype.is_integer else 2.0**-dtype.digits)
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(result)):
        return False
    error = np.linalg.norm(result[finite] - expected[finite])
    return bool(error <= tolerance * np.linalg.norm(expected[finite]))


def _time(
    primitive: Primitive, stream: Stream, rotation: list[dict[str, Memory]], best: float
) -> float:
    def mean(repeats: int) -> float:
        def work() -> None:
            for i in range(repeats):
                primitive.execute(stream, rotation[i % len(rotation)])

        return stream.queue.seconds(work) / repeats

    estimate = mean(1)
    if estimate > HOPELESS * best + ROUND_SECONDS:
        return estimate
    repeats = min(int(ROUND_SECONDS / estimate) + 1, MAX_REPEATS)
    return min(mean(repeats) for _ in range(ROUNDS))
