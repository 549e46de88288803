"""A sweep of a card's matmul over types, scales, zero points, groups, layouts and tails.

    python -m benchmarks.nvidia.forms

A form's floor is the longer of two times: to read its bytes, and to multiply at cuBLASLt's rate on
large matrices of src's width. Weights miss L2. The worst forms are printed last.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch

import onedpy as od
from benchmarks.forms import Form
from benchmarks.nvidia import peers
from benchmarks.nvidia.rows import CUBE
from benchmarks.nvidia.timing import device_us, rotated_with
from benchmarks.sweep import each, forms, sweep

GRAPH_US, REPLAYS = 1000, 3
SCALE, ZERO_POINT = 2**-6, 3

BF16 = Form("bf16", "bf16", "bf16", k=4096, n=4096)
INT8 = BF16.but(src="s8", weights="s8", scales="f32", src_scales="f32")
FP8 = INT8.but(src="f8_e4m3", weights="f8_e4m3")
W4A16 = BF16.but(weights="u4", scales="bf16", zero_points="u4", group=128)
W4A8 = INT8.but(weights="s4", scales="bf16", group=128)

LAYOUTS = [*each("layout", "ab", "ba"), {"src_layout": "ba"}]
TAILS = [*each("n", 4095, 4100), *each("k", 4095, 4104), {"k": 1024, "n": 16384}]
TAILS += [{"k": 16384, "n": 1024}]
ASYMMETRIC_SRC = {"src": "u8", "src_zero_points": "s32"}
OF_GROUPS = [
    *each("scales", "f16", "f32", "f64"),
    *each("group", 32, 64, 256, None),
    {"scales_layout": "ba"},
]
FAMILIES = {
    "bf16": (BF16, [*LAYOUTS, *TAILS, {"src": "f16", "weights": "f16"}, {"dst": "f32"}]),
    "int8": (
        INT8,
        [
            *LAYOUTS,
            *TAILS,
            ASYMMETRIC_SRC,
            {"weights": "u8", "zero_points": "s32"},
            {"scales": "f64", "src_scales": "f64"},
            {"scales": None, "src_scales": None, "dst": "s32"},
            {"group": 128},
            {"group": 128, "src_group": 128},
            {"group": 128, "weights": "u8", "zero_points": "u8"},
        ],
    ),
    "fp8": (FP8, [*LAYOUTS, {"src": "f8_e5m2"}, {"group": 128}, {"group": 128, "src_group": 128}]),
    "w8a16": (
        BF16.but(weights="s8", scales="f32"),
        [
            *LAYOUTS,
            *each("weights", "f8_e4m3", "f8_e5m2"),
            *each("group", 32, 128),
            {"src": "f16"},
            {"src": "f32", "dst": "f32"},
            {"zero_points": "s32"},
            {"weights": "f8_e4m3", "scales": "e8m0", "group": 32},
        ],
    ),
    "w4a16": (
        W4A16,
        [
            *LAYOUTS,
            *TAILS,
            *OF_GROUPS,
            *each("zero_points", "u8", "s32"),
            {"group": 16},
            {"src": "f16", "scales": "f32", "zero_points": "s32"},
            {"src": "f32", "dst": "f32"},
            {"weights": "s4", "zero_points": None},
            {"weights": "f4_e2m1", "zero_points": None, "scales": "e8m0", "group": 32},
            {"weights": "f4_e2m1", "zero_points": None, "scales": "f8_e4m3", "group": 16},
        ],
    ),
    "w4a8": (
        W4A8,
        [
            *LAYOUTS,
            *TAILS,
            *OF_GROUPS,
            ASYMMETRIC_SRC,
            {"src_group": 128},
            {"src": "f8_e4m3"},
            {"src": "f8_e4m3", "src_group": 128},
            {"src": "f8_e4m3", "weights": "u4", "zero_points": "s32"},
            *({"weights": "u4", "zero_points": dtype} for dtype in ("u4", "s32")),
        ],
    ),
}


def storage(name, desc, engine):
    """Random bytes for weights, and ordinary values for the rest, some of which a kernel checks."""
    tensor = torch.randint(256, (desc.size,), dtype=torch.uint8, device="cuda")
    if name.endswith(("scales", "zero_points")):
        value = SCALE if name.endswith("scales") else ZERO_POINT
        od.Memory(desc, engine, tensor).write(np.full(desc.dims, value, np.float32))
    return tensor


@cache
def form_us(form, stream):
    engine = stream.engine
    pd = form.pd(engine)
    tensors = {name: storage(name, pd.desc(name), engine) for name in sorted(pd.args)}
    cold = [name for name in tensors if name.startswith("weights")]
    execute, calls = pd.create().execute, []
    for copies in rotated_with(*map(tensors.get, cold)):
        own = tensors | dict(zip(cold, copies, strict=True))
        args = {name: od.Memory(pd.desc(name), engine, tensor) for name, tensor in own.items()}
        calls.append(partial(execute, stream, args))
    return device_us(calls, GRAPH_US, REPLAYS)


def measure(stream, form, first):
    pd = form.pd(stream.engine)
    cube_us = (peers.cublaslt_s8 if pd.desc("src").dtype.bits == 8 else peers.linear)(*CUBE)
    multiplying = cube_us * form.m * form.n * form.k / np.prod(CUBE)
    reading = peers.read(sum(pd.desc(name).size for name in pd.args) // 4 * 4)
    return form_us(form, stream), max(reading, multiplying), form_us(first, stream)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64, 2048])
    parser.add_argument("--match", default="", help="only the forms whose name matches this regex")
    options = parser.parse_args()
    engine = od.Engine("cuda")
    chosen = [pair for _, pairs in forms(FAMILIES, options.rows, options.match) for pair in pairs]
    with ThreadPoolExecutor() as pool:  # Compiling takes longer than timing.
        list(pool.map(lambda pair: pair[0].pd(engine).create(), chosen))
    with torch.cuda.stream(torch.cuda.Stream()):
        stream = od.Stream(engine, torch.cuda.current_stream())
        sweep(FAMILIES, options.rows, options.match, partial(measure, stream))


if __name__ == "__main__":
    main()
