"""The CPU's attention beside PyTorch's: the same tensors and threads, timed in turns.

    python -m benchmarks.cpu_attention --threads 2

To hold both to AVX2, pass --isa avx2 and set ATEN_CPU_CAPABILITY=avx2, MKL_ENABLE_INSTRUCTIONS=AVX2
and ONEDNN_MAX_CPU_ISA=AVX2.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import onedpy as od
from benchmarks.forms import one_round

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# name: (B, H, Hkv, Sq, Sk, D, "causal", "mask" or None)
CASES = {
    "prefill 2048, 8 heads on 2 of 128": (1, 8, 2, 2048, 2048, 128, "causal"),
    "prefill 512, 9 heads on 3 of 64": (1, 9, 3, 512, 512, 64, "causal"),
    "encoder 8 × 128, 12 heads of 64": (8, 12, 12, 128, 128, 64, None),
    "encoder 577, 16 heads of 80, masked": (1, 16, 16, 577, 577, 80, "mask"),
    "decode 4096, 32 heads on 8 of 128": (1, 32, 8, 1, 4096, 128, None),
    "decode 4096, 32 heads of 128": (1, 32, 32, 1, 4096, 128, None),
    "decode 256, 9 heads on 3 of 64": (1, 9, 3, 1, 256, 64, None),
    "decode 16 × 1024, 8 heads on 1 of 256": (16, 8, 1, 1, 1024, 256, None),
}


def both(isa, dtype, batch, heads, kv_heads, queries, keys, size, hiding):
    """A call of ours and one of PyTorch's, which have been checked against each other."""
    engine, is_causal = od.Engine("cpu"), hiding == "causal"
    query, dst = torch.randn(2, batch, heads, queries, size, dtype=dtype)
    key, value = torch.randn(2, batch, kv_heads, keys, size, dtype=dtype)
    mask = torch.randn(queries, keys, dtype=dtype) if hiding == "mask" else None
    tensors = {"query": query, "key": key, "value": value, "dst": dst, "mask": mask}
    args = {name: od.Memory.from_array(t, engine) for name, t in tensors.items() if t is not None}
    descs = {f"{name}_md": memory.desc for name, memory in args.items()}
    primitive = od.attention_pd(engine, **descs, causal=is_causal, impl=isa).create()
    ours = partial(primitive.execute, od.Stream(engine), args)
    options = {"is_causal": is_causal, "enable_gqa": heads != kv_heads}
    theirs = partial(F.scaled_dot_product_attention, query, key, value, mask, **options)
    ours()
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(dst, theirs(), atol=tolerance, rtol=tolerance)
    return ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--isa", choices=("avx512_vnni", "avx2", "portable"))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["f32", "bf16"])
    parser.add_argument("--threads", type=int, default=od.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5, help="each side's best round counts")
    parser.add_argument("--match", default="", help="only the cases whose name contains this")
    options = parser.parse_args()
    od.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    # One thread's own time stays meaningful on a busy machine.
    clock = time.thread_time if options.threads == 1 else time.perf_counter

    print(f"{options.threads} threads, PyTorch {torch.__version__}\n")
    print("| Case | Type | onedpy, ms | PyTorch, ms | Speed |\n" + "|---" * 5 + "|")
    for name in (name for name in CASES if options.match in name):
        for dtype in options.dtypes:
            runs = both(options.isa, DTYPES[dtype], *CASES[name])
            rounds = [[one_round(run, clock) for run in runs] for _ in range(options.rounds)]
            own, peer = np.min(rounds, axis=0) * 1e3
            print(f"| {name} | {dtype} | {own:.3g} | {peer:.3g} | {peer / own:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
