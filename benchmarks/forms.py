"""The ways of spelling a matmul, and a timer whose weights miss the caches."""

import itertools
import statistics
import time
import timeit
from typing import NamedTuple

import numpy as np

import onedpy as od

COLD_BYTES = 256 << 20  # So many bytes of weights take turns, which no cache holds.
ROUND_SECONDS = 0.08
SETTLE_SECONDS = 0.12  # Another library's threads stop spinning within this time.

rng = np.random.default_rng(0)


class Form(NamedTuple):
    """`scales`, `zero_points` and their like are types. A `group` of None is all of K."""

    src: str
    weights: str
    dst: str = "f32"
    layout: str = "any"
    src_layout: str = "ab"
    scales: str | None = None
    zero_points: str | None = None
    group: int | None = None
    scales_layout: str | None = None
    src_scales: str | None = None
    src_zero_points: str | None = None
    src_group: int | None = None
    m: int = 1
    k: int = 3072
    n: int = 3072

    def but(self, **changes):
        return self._replace(**changes)

    def pd(self, engine, impl=None):
        by_column = {"axes": (0, 1), "groups": (self.group, 1)} if self.group else {"axes": (1,)}
        by_column["layout"] = self.scales_layout
        by_row = {"axes": (0, 1), "groups": (1, self.src_group)}
        by_row = by_row if self.src_group else {"axes": (0,)}

        def parameters(kind, of_src, of_weights):
            given = {"src": (of_src, by_row), "weights": (of_weights, by_column)}
            return {name: kind(**grid, dtype=t) for name, (t, grid) in given.items() if t}

        attr = od.Attr(
            parameters(od.Scales, self.src_scales, self.scales),
            parameters(od.ZeroPoints, self.src_zero_points, self.zero_points),
        )
        src = od.MemoryDesc((self.m, self.k), self.src, self.src_layout)
        weights = od.MemoryDesc((self.k, self.n), self.weights, self.layout)
        dst = od.MemoryDesc((self.m, self.n), self.dst)
        return od.matmul_pd(engine, src, weights, dst, attr, impl=impl)


def random(desc, engine):
    dtype = desc.dtype
    if dtype.is_integer:
        values = rng.integers(max(dtype.min, -128), min(dtype.max, 127), desc.dims, np.int8, True)
    else:
        values = rng.standard_normal(desc.dims, np.float32)
    return od.Memory(desc, engine).write(abs(values) if dtype == "e8m0" else values)


def cold_bytes(pd):
    """The bytes of a matmul's weights, with their scales and zero points."""
    return sum(pd.desc(name).size for name in pd.args if name.startswith("weights"))


def argument_sets(pd, engine):
    """Arguments that share all but the weights, of which each set has a copy."""
    first = {name: random(pd.desc(name), engine) for name in pd.args}
    stored = {name: first[name].read_bytes() for name in first if name.startswith("weights")}
    return [
        first | {n: od.Memory(pd.desc(n), engine).write_bytes(data) for n, data in stored.items()}
        for _ in range(min(COLD_BYTES // cold_bytes(pd) + 1, 256))
    ]


def cold_runner(pd, engine):
    """A function that executes the primitive, each time on the next copy of its weights."""
    primitive, stream = pd.create(), od.Stream(engine)
    sets = argument_sets(pd, engine)
    for args in sets[:2]:
        primitive.execute(stream, args)
    turns = itertools.cycle(sets)
    return lambda: primitive.execute(stream, next(turns))


def one_round(run, clock=time.perf_counter):
    """The median seconds of a call."""
    time.sleep(SETTLE_SECONDS)
    run()
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = clock()
        run()
        times.append(clock() - start)
    return statistics.median(times)


def in_turns(runs, rounds):
    """The best round of each function, in µs."""
    return np.min([[one_round(run) for run in runs] for _ in range(rounds)], axis=0) * 1e6


def call_by_call(runs):
    """The median µs of each function, where all are ours and so need no pause between them."""
    times, deadline = [], time.perf_counter() + ROUND_SECONDS * len(runs)
    while len(times) < 9 or time.perf_counter() < deadline:
        times.append([timeit.timeit(run, number=1) for run in runs])
    return np.median(times, axis=0) * 1e6
