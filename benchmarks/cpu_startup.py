"""What the CPU engine costs before its first result: python benchmarks/cpu_startup.py"""

import json
import os
import statistics
import subprocess
import sys
import tempfile

RUNS = 5
PROGRAM = """
import json, time
times, last = {}, time.perf_counter()

def lap(name):
    global last
    times[name], last = time.perf_counter() - last, time.perf_counter()

import onedpy as od
lap("`import onedpy`, NumPy included")
cpu = od.Engine("cpu")
tiny = od.MemoryDesc((32, 32), "f32")
od.matmul_pd(cpu, tiny, tiny, tiny).create()
lap("Create a tiny matmul")
rows, weights = od.MemoryDesc((od.RUNTIME, 4096), "f32"), od.MemoryDesc((4096, 4096), "u4", "any")
groups = {"axes": (0, 1), "groups": (128, 1)}
attr = od.Attr(
    {"weights": od.Scales(**groups)},
    {"weights": od.ZeroPoints(**groups, dtype="u4")},
    [od.Eltwise("gelu_tanh")],
)
pd = od.matmul_pd(cpu, rows, weights, rows, attr, bias_md=od.MemoryDesc((1, 4096), "f32"))
pd.create()
lap("Create f32 × u4 with zero points, bias and GELU")
print(json.dumps(times))
"""


def run(cache):
    environment = os.environ | {"ONEDPY_CACHE_DIR": cache}
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))


def main():
    first, second = [], []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            first.append(run(cache))
            second.append(run(cache))
    print("| Step | First process, s | Second process, s |\n|---|---|---|")
    for step in first[0]:
        cold, warm = (statistics.median(times[step] for times in runs) for runs in (first, second))
        print(f"| {step} | {cold:.2f} | {warm:.2f} |")


if __name__ == "__main__":
    main()
