"""The CPU engine beside oneDNN: same data, same threads, same instruction set, timed in turns.

    micromamba create -p /tmp/onednn -c conda-forge onednn
    LD_LIBRARY_PATH=/tmp/onednn/lib python -m benchmarks.cpu --isa avx2

Matmuls have scales, a bias and GELU on both sides. oneDNN gets the fastest of its weight layouts.
NumPy's BLAS reads its settings on import: hold it to AVX2 with OPENBLAS_CORETYPE=Haswell, and to
fewer threads with OPENBLAS_NUM_THREADS.
"""

import argparse
import os
import time

import numpy as np

import onedpy as od
from benchmarks.cpu_onednn import OneDnn, Refused
from benchmarks.forms import one_round

ONEDNN_ISA = {"avx2": "AVX2", "avx512_vnni": "AVX512_CORE_VNNI"}
GROUP = 128
# This is one step of each type, as a fraction of the largest value.
ROUNDING = {"bf16": 2**-7, "f16": 2**-10, "s8": 2**-6, "u8": 2**-6}

# name: (src, weights, M, N = K, whether it has scales, bias and GELU)
MATMULS = {
    "f32 1024³": ("f32", "f32", 1024, 1024, True),
    "int8 1024³": ("u8", "s8", 1024, 1024, True),
    "int8 4096², M = 1": ("u8", "s8", 1, 4096, True),
    "int8 4096², M = 16": ("u8", "s8", 16, 4096, True),
    "f32 × s4 4096², M = 1": ("f32", "s4", 1, 4096, True),
    "f32 × s4 4096², M = 16": ("f32", "s4", 16, 4096, True),
    "f32 × u4 with zero points 4096², M = 1": ("f32", "u4", 1, 4096, True),
    "f32 × u4 with zero points 4096², M = 16": ("f32", "u4", 16, 4096, True),
    "f32 1024³, bare": ("f32", "f32", 1024, 1024, False),
    "int8 1024³, bare": ("u8", "s8", 1024, 1024, False),
}
# name: (src, dst)
REORDERS = {
    "f32 ab → Ab32a 4096²": (("f32", "ab"), ("f32", "Ab32a")),
    "f32 Ab32a → ab 4096²": (("f32", "Ab32a"), ("f32", "ab")),
    "s8 ab → Ab32a 4096²": (("s8", "ab"), ("s8", "Ab32a")),
    "s8 Ab32a → ab 4096²": (("s8", "Ab32a"), ("s8", "ab")),
    "f32 → s8 4096²": (("f32", "ab"), ("s8", "ab")),
}
# name: (M = N = K,)
PLAIN = {"f32 2048³, row-major, beside NumPy": (2048,)}

engine, rng = od.Engine("cpu"), np.random.default_rng(0)
stream = od.Stream(engine)


def random(desc, scale=1.0):
    """Integers stay within ±63, where oneDNN's AVX2 sums are exact and results can be compared."""
    dtype = desc.dtype
    if dtype.is_integer:
        values = rng.integers(max(dtype.min, -63), min(dtype.max, 63), desc.dims, np.int8, True)
    else:
        values = rng.uniform(-scale, scale, desc.dims).astype(np.float32)
    return od.Memory(desc, engine).write(values)


def executor(pd, args):
    primitive = pd.create()
    return lambda: primitive.execute(stream, args)


def matmul(peer, isa, src, weights, m, size, is_fused):
    """Returns dst, onedpy's function, and oneDNN's by name."""
    scales, zero_points = {"weights": od.Scales(axes=(1,))}, {}
    if src == "u8":
        scales["src"] = od.Scales()
    if weights in ("s4", "u4"):
        scales["weights"] = od.Scales(axes=(0, 1), groups=(GROUP, 1))
    if weights == "u4":
        zero_points["weights"] = od.ZeroPoints(axes=(0, 1), groups=(GROUP, 1), dtype="u8")
    attr = od.Attr(scales, zero_points, [od.Eltwise("gelu_tanh")]) if is_fused else od.Attr()
    descs = [((m, size), src), ((size, size), weights, "any"), ((m, size), "f32")]
    bias = od.MemoryDesc((1, size), "f32") if is_fused else None
    pd = od.matmul_pd(engine, *(od.MemoryDesc(*d) for d in descs), attr, bias_md=bias, impl=isa)

    args = {name: random(pd.desc(name), 0.01 if "scales" in name else 1) for name in pd.args}
    values = od.Memory(od.MemoryDesc((size, size), "f32"), engine).write(args["weights"].numpy())
    theirs = {}
    for layout in ("any", "ba", "ab"):
        name, run = peer.matmul(args, attr, values, layout)
        theirs[f"{name}, {layout}"] = run
    return args["dst"], executor(pd, args), theirs


def reorder(peer, isa, src, dst):
    attr = od.Attr({"dst": od.Scales()} if src[0] != dst[0] else None)
    pd = od.reorder_pd(
        engine, *(od.MemoryDesc((4096, 4096), *d) for d in (src, dst)), attr, impl=isa
    )
    args = {name: random(pd.desc(name), 50) for name in pd.args}
    if "dst_scales" in args:
        args["dst_scales"].write(np.full((1, 1), 0.5))
    return args["dst"], executor(pd, args), dict([peer.reorder(args, attr)])


def plain(_, isa, size):
    a, b, c = rng.uniform(-1, 1, (3, size, size)).astype(np.float32)
    args = {"src": a, "weights": b, "dst": c}
    args = {name: od.Memory.from_array(array, engine) for name, array in args.items()}
    pd = od.matmul_pd(engine, *(memory.desc for memory in args.values()), impl=isa)
    return args["dst"], executor(pd, args), {"NumPy's BLAS": lambda: np.matmul(a, b, out=c)}


def check_agreement(dst, ours, theirs):
    ours()
    expected = dst.numpy().astype(np.float32)
    for run in theirs.values():
        dst.write_bytes(np.zeros(dst.desc.size, np.uint8))
        run()
        tolerance = ROUNDING.get(dst.desc.dtype, 1e-4) * np.abs(expected).max()
        assert np.abs(dst.numpy() - expected).max() <= tolerance


def start(description, onednn_isa, **numbers):
    """Parse the command line, and return its options, the peer and the clock.

    `numbers` are further options, with their defaults.
    """
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--isa", choices=onednn_isa, default="avx2")
    parser.add_argument("--threads", type=int, default=od.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5, help="each side's best round counts")
    parser.add_argument("--match", default="", help="only the cases whose name contains this")
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    os.environ.update(
        ONEDNN_MAX_CPU_ISA=onednn_isa[options.isa], OMP_NUM_THREADS=str(options.threads)
    )
    od.set_num_threads(options.threads)
    peer = OneDnn()
    print(f"{options.isa}, {options.threads} threads, oneDNN {peer.version}\n")
    # One thread's own time stays meaningful on a busy machine.
    return options, peer, time.thread_time if options.threads == 1 else time.perf_counter


def compare(description, groups, onednn_isa, unit="ms"):
    """Print a table. `groups` pairs each function that makes a case with its cases by name."""
    options, peer, clock = start(description, onednn_isa)
    print(f"| Case | onedpy, {unit} | Peer, {unit} | Speed | The peer ran |\n" + "|---" * 5 + "|")
    for make, cases in groups:
        for name, problem in cases.items():
            if options.match not in name:
                continue
            try:
                dst, ours, theirs = make(peer, options.isa, *problem)
            except Refused:
                print(f"| {name} | | | | oneDNN refused it |")
                continue
            if dst is not None:
                check_agreement(dst, ours, theirs)
            runs = [ours, *theirs.values()]
            rounds = [[one_round(run, clock) for run in runs] for _ in range(options.rounds)]
            own, *others = np.min(rounds, axis=0) * {"ms": 1e3, "µs": 1e6}[unit]
            best, winner = min(zip(others, theirs, strict=True))
            print(f"| {name} | {own:.2f} | {best:.2f} | {best / own:.2f}× | {winner} |")


if __name__ == "__main__":
    compare(__doc__, ((matmul, MATMULS), (reorder, REORDERS), (plain, PLAIN)), ONEDNN_ISA)
