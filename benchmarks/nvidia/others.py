"""Reorders against a device copy, and times on the host."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import onedpy as od
from benchmarks.nvidia import peers
from benchmarks.nvidia.layers import Run, random
from benchmarks.nvidia.rows import DECODE
from benchmarks.nvidia.schemes import BF16_BIAS, W4A16, W8A8
from benchmarks.nvidia.timing import device_us, host_us, rotated
from benchmarks.result import Result, label

SQUARE = (8192, 8192)
ACTIVATIONS = (4096, 14336)
CHECKED_ROWS = 64
SMALL = (16, 256, 256)
DYNAMIC = {
    "per row to s8": ("s8", od.Scales(axes=(0,), dynamic=True)),
    "1×128 to fp8": ("f8_e4m3", od.Scales(3, groups=(1, 128), dynamic=True)),
    "MX to fp8": ("f8_e4m3", od.Scales(3, groups=(1, 32), dtype="e8m0", dynamic=True)),
}
CREATE = """
import time, onedpy as od
scales = {"src": od.Scales(axes=(0,)), "weights": od.Scales(axes=(1,))}
attr = od.Attr(scales, post_ops=[od.Eltwise("gelu_tanh")])
descs = [od.MemoryDesc((4096, 4096), t, "any") for t in ("s8", "s8", "bf16")]
pd = od.matmul_pd(od.Engine("cuda"), *descs, attr)
start = time.perf_counter()
pd.create()
print((time.perf_counter() - start) * 1e6)
"""


def creation(_stream):
    """In two new processes, the second of which finds what the first compiled."""
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a disk cache of its own, which would hide the first compilation.
        env = os.environ | {"ONEDPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", CREATE]
        cold, warm = (float(subprocess.check_output(command, env=env)) for _ in range(2))
    yield Result("`create()` from the disk cache", "the first `create()`", warm, cold)


def whole_model(_stream):
    """In a new process, which has compiled nothing."""
    torch.cuda.empty_cache()
    command = [sys.executable, "-m", "benchmarks.generate", "--device=cuda", "--json"]
    return (Result(*fields) for fields in json.loads(subprocess.check_output(command)))


def reorders(stream):
    plain = od.MemoryDesc(SQUARE, "s8")
    for order in ("col32", "col4_4r2_8c", "col32_2r_4r4"):
        blocked = od.MemoryDesc(SQUARE, "s8", order)
        yield _reorder(f"s8 8192², plain → {order}", stream, plain, blocked)
        yield _reorder(f"s8 8192², {order} → plain", stream, blocked, plain)
    for name, (dtype, scales) in DYNAMIC.items():
        descs = (od.MemoryDesc(ACTIVATIONS, t) for t in ("bf16", dtype))
        yield _reorder(f"bf16 4096×14336, {name}", stream, *descs, od.Attr({"dst": scales}))


def _reorder(name, stream, src_md, dst_md, attr=None):
    engine = stream.engine
    pd = od.reorder_pd(engine, src_md, dst_md, attr)
    outputs = [arg for arg in pd.args if arg != "src"]
    every = [
        {"src": od.Memory(src_md, engine, source)}
        | {n: od.Memory(pd.desc(n), engine) for n in outputs}
        for source in rotated(random(src_md.dims, src_md.dtype)[0].view(torch.uint8))
    ]
    time = device_us([partial(pd.create().execute, stream, args) for args in every])

    src, dst, *scales = (every[0][arg].numpy() for arg in ("src", *outputs))
    if scales:
        src, dst, scales = (x[-CHECKED_ROWS:].astype(np.float32) for x in (src, dst, *scales))
        dst *= scales.repeat(dst.shape[1] // scales.shape[1], 1)
        assert np.linalg.norm(dst - src) < 2**-4 * np.linalg.norm(src)
    else:
        assert np.array_equal(src, dst)
    return Result(
        name, "a device copy of as many bytes", time, peers.copy((src_md.size + dst_md.size) // 2)
    )


def between_neighbours(stream):
    """Another library's kernel does not overlap its end with the next one's start, as ours do."""
    calls, neighbour = Run(W4A16, stream, DECODE[0]).calls(), torch.zeros(1, device="cuda").zero_
    pair = 2 * device_us([step for call in calls for step in (call, neighbour)])
    ours = pair - device_us([neighbour] * len(calls))
    name = f"W4A16, {label(DECODE[0])}, between PyTorch's kernels, less their time"
    yield Result(name, "back to back", ours, device_us(calls))


def host_times(stream):
    w8a8, bf16 = (Run(layer, stream, SMALL) for layer in (W8A8, BF16_BIAS))
    src, weights, bias = (bf16.stored[name] for name in ("src", "weights", "bias"))
    for name, run, bare_name, bare_call in [
        ("W8A8", w8a8, "a bare `cuLaunchKernel`", peers.empty_launch(stream)),
        ("bf16 + bias", bf16, "a bare `cublasLtMatmul`", peers.cublaslt_bias_call(bf16)),
    ]:
        calls = [run.calls()[0], partial(F.linear, src, weights, bias[0]), bare_call]
        ours, *times = host_us(calls)
        for peer, time in zip(["`F.linear`", bare_name], times, strict=True):
            yield Result(f"host time of `execute`, {name}", peer, ours, time, impl=run.pd.impl)
