"""The matmul on AMX tiles, beside the oneDNN that PyTorch bundles.

    python -m benchmarks.cpu_amx --threads 12

Every matmul has a bias and a bf16 dst. int8 is u8 × s8, with a scale for src and one for each
column. A fused case adds GELU and, for int8, a zero point of src. Each side packs the weights in
its own way, and takes turns among more copies of them than the caches hold. oneDNN is timed
both through PyTorch's call and alone, by its own log.
"""

import argparse
import itertools
import statistics
import time
import timeit
from functools import partial
from typing import NamedTuple

import numpy as np

import onedpy as od
from benchmarks.cpu_torch import TorchOneDnn

COLD_BYTES = 512 << 20  # A server's shared cache can hold 300 MB.
# A shared host changes its speed several times a second, so rounds are short and many.
ROUND_SECONDS = 0.015
SETTLE_SECONDS = 0.03  # OpenMP's threads stop spinning within this time.
BF16_ROUNDING = 2.0**-7

engine, rng = od.Engine("cpu"), np.random.default_rng(0)
stream = od.Stream(engine)


class Case(NamedTuple):
    src: str
    m: int
    k: int
    n: int
    is_fused: bool = False

    def __str__(self):
        shape = f"{self.m}×{self.k} by {self.k}×{self.n}"
        return f"{'int8' if self.src == 'u8' else self.src} {shape}{', fused' * self.is_fused}"

    def pd(self):
        src, m, k, n, is_fused = self
        is_integer = src == "u8"
        attr = od.Attr(
            {"src": od.Scales(), "weights": od.Scales(axes=(1,))} if is_integer else {},
            {"src": od.ZeroPoints()} if is_integer and is_fused else {},
            [od.Eltwise("gelu_tanh")] * is_fused,
        )
        descs = ((m, k), src), ((k, n), "s8" if is_integer else src, "any"), ((m, n), "bf16")
        bias = od.MemoryDesc((1, n), "f32" if is_integer else src)
        descs = (od.MemoryDesc(*desc) for desc in descs)
        return od.matmul_pd(engine, *descs, attr, bias_md=bias, impl="amx")


CASES = [
    Case(src, *problem)
    for src in ("u8", "bf16")
    for problem in (
        *((m, 4096, 4096) for m in (16, 64, 256, 2048)),
        (1024, 1024, 1024),
        (512, 11008, 4096),
        (300, 768, 3072, True),
    )
]


def random(name, desc):
    dtype = desc.dtype
    if dtype.is_integer:
        values = rng.integers(max(dtype.min, -128), min(dtype.max, 127), desc.dims, np.int8, True)
    else:
        values = (rng.random(desc.dims, np.float32) - 0.5) * (0.02 if "scales" in name else 2)
    return values.astype(dtype.numpy)


def in_rotation(runs):
    turns = itertools.cycle(runs)
    return lambda: next(turns)()


def runners(case, peer):
    """onedpy's function and PyTorch's, which have been checked against each other."""
    pd = case.pd()
    arrays = {name: random(name, pd.desc(name)) for name in pd.args if name != "dst"}
    args = {name: od.Memory(pd.desc(name), engine) for name in pd.args}
    for name, values in arrays.items():
        args[name].write(values)
    desc, packed = pd.desc("weights"), args["weights"].read_bytes()
    copies = [od.Memory(desc, engine).write_bytes(packed) for _ in range(COLD_BYTES // desc.size)]
    execute = pd.create().execute
    ours = in_rotation([partial(execute, stream, args | {"weights": copy}) for copy in copies])
    theirs = in_rotation(peer.linears(arrays, len(copies), case.is_fused))
    ours()
    expected = theirs().float().numpy()
    error = np.abs(args["dst"].numpy().astype(np.float32) - expected).max()
    assert error <= BF16_ROUNDING * np.abs(expected).max()
    return ours, theirs


def one_round(run):
    """The seconds of each call. The first has to wake the threads."""
    time.sleep(SETTLE_SECONDS)
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 4 or time.perf_counter() < deadline:
        times.append(timeit.timeit(run, number=1))
    return times


def measure(case, peer, rounds):
    """Each round's median µs in onedpy, in PyTorch and within its oneDNN, and oneDNN's kernel."""
    ours, theirs = runners(case, peer)
    medians = []
    for _ in range(rounds):
        calls = one_round(ours), one_round(theirs)
        kernels, logged = zip(*peer.logged(partial(one_round, theirs)), strict=True)
        medians.append([statistics.median(times[1:]) * 1e6 for times in (*calls, logged)])
    return *np.transpose(medians), kernels[0]


def beside(own, theirs):
    """The cells for the peer's time, and for onedpy's speed over it with its quartiles."""
    low, speed, high = np.percentile(theirs / own, (25, 50, 75))
    return f"{np.median(theirs):,.0f} | **{speed:.2f}×** ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=od.get_num_threads())
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--match", default="", help="only the cases whose name contains this")
    options = parser.parse_args()
    od.set_num_threads(options.threads)
    peer = TorchOneDnn(options.threads)
    print(f"{options.threads} threads, oneDNN {peer.version}\n")
    print("| Case | onedpy, µs | PyTorch's call | Speed | oneDNN alone | Speed | oneDNN ran |")
    print("|---" * 7 + "|", flush=True)
    for case in CASES:
        if options.match in str(case):
            own, call, alone, kernel = measure(case, peer, options.rounds)
            cells = case, f"{np.median(own):,.0f}", beside(own, call), beside(own, alone), kernel
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
