"""The SYCL engine's CPU device beside oneDNN: same data, all cores, timed in turns.

    micromamba create -p /tmp/onednn -c conda-forge onednn
    LD_LIBRARY_PATH=/tmp/onednn/lib python -m benchmarks.sycl

oneDNN gets the fastest of its weight layouts. onedpy's weights are row-major.
"""

import argparse
import os
import time

import numpy as np

import onedpy as od
from benchmarks.cpu import random
from benchmarks.cpu_onednn import OneDnn
from benchmarks.forms import one_round

# name: (the variable that caps the OpenCL compiler, the one that caps oneDNN)
ISAS = {"native": ("auto", "ALL"), "avx2": ("core-avx2", "AVX2")}
FUSED = od.Attr({"weights": od.Scales(axes=(1,))}, post_ops=[od.Eltwise("gelu_tanh")])
# name: (src, weights, M = N = K, attributes, the target)
CASES = {
    "f32 1024³, bias": ("f32", "f32", 1024, od.Attr(), 0.5),
    "f32 1024³, scales, bias, GELU": ("f32", "f32", 1024, FUSED, 0.5),
    "f32 2048³, bias": ("f32", "f32", 2048, od.Attr(), None),
    "int8 1024³, scales, bias, GELU": ("u8", "s8", 1024, FUSED, None),
}


def runs(engine, peer, src, weights, size, attr):
    """onedpy's function, then oneDNN's, once their results have been seen to agree."""
    descs = (od.MemoryDesc((size, size), dtype) for dtype in (src, weights, "f32"))
    pd = od.matmul_pd(engine, *descs, attr, bias_md=od.MemoryDesc((1, size), "f32"))
    host = {name: random(pd.desc(name), 0.01 if "scales" in name else 1) for name in pd.args}
    args = {name: od.Memory.from_array(memory, engine) for name, memory in host.items()}
    primitive, stream = pd.create(), od.Stream(engine)

    def ours():
        primitive.execute(stream, args)
        stream.wait()

    plain = od.Memory(host["dst"].desc, host["dst"].engine).write(host["weights"].numpy())
    theirs = [peer.matmul(host, attr, plain, layout)[1] for layout in ("any", "ba", "ab")]
    ours()
    theirs[0]()
    expected = host["dst"].numpy()
    assert np.abs(args["dst"].numpy() - expected).max() <= 1e-4 * np.abs(expected).max()
    return ours, *theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--isa", choices=ISAS, default="native")
    parser.add_argument("--rounds", type=int, default=7, help="each side's best round counts")
    options = parser.parse_args()
    variables = "CL_CONFIG_CPU_TARGET_ARCH", "ONEDNN_MAX_CPU_ISA"
    os.environ.update(zip(variables, ISAS[options.isa], strict=True))
    os.environ["ONEAPI_DEVICE_SELECTOR"] = "opencl:cpu"
    engine, peer = od.Engine("sycl"), OneDnn()
    if options.isa == "avx2":
        engine.device.lanes = 8  # the driver reports the CPU's, whatever it compiles for

    print(f"{engine.name}, {options.isa}, {engine.versions()}, oneDNN {peer.version}\n")
    print("| Case | onedpy, ms | oneDNN, ms | Speed | Target |\n" + "|---" * 5 + "|")
    for name, (*problem, target) in CASES.items():
        sides = runs(engine, peer, *problem)
        rounds = [[one_round(s, time.perf_counter) for s in sides] for _ in range(options.rounds)]
        own, *others = np.min(rounds, axis=0) * 1e3
        best, goal = min(others), f"{target}×" if target else ""
        print(f"| {name} | {own:.1f} | {best:.1f} | {best / own:.2f}× | {goal} |")


if __name__ == "__main__":
    main()
