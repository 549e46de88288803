"""The CPU's row primitives beside oneDNN's: same data, same threads, timed in turns.

    micromamba create -p /tmp/onednn -c conda-forge onednn
    LD_LIBRARY_PATH=/tmp/onednn/lib python -m benchmarks.cpu_rows --isa avx512_vnni

Beside `avx512_vnni`, oneDNN may use every instruction that the processor has. What it has no
primitive for is timed beside its copy of as many bytes.
"""

import numpy as np

import onedpy as od
from benchmarks.cpu import compare, engine, executor, random, rng

MD = od.MemoryDesc
ONEDNN_ISA = {"avx2": "AVX2", "avx512_vnni": "ALL"}
EPS = 1e-5

# name: (dims, src's type, dst's type, whether it is an RMS norm)
NORMS = {
    "layer norm f32 4096²": ((4096, 4096), "f32", "f32", False),
    "layer norm f32 512×768": ((512, 768), "f32", "f32", False),
    "layer norm bf16 512×4096": ((512, 4096), "bf16", "bf16", False),
    "layer norm f32 → s8 512×1000": ((512, 1000), "f32", "s8", False),
    "RMS norm f32 128×4096": ((128, 4096), "f32", "f32", True),
    "RMS norm f32 4096²": ((4096, 4096), "f32", "f32", True),
    "RMS norm bf16 512×4096": ((512, 4096), "bf16", "bf16", True),
    "RMS norm f32 16384×64": ((16384, 64), "f32", "f32", True),
}
# name: (dims, type, layout, axis, whether it gives logarithms)
SOFTMAXES = {
    "softmax f32 4096²": ((4096, 4096), "f32", "ab", 1, False),
    "softmax f32 1536×384": ((1536, 384), "f32", "ab", 1, False),
    "softmax bf16 2048×1024": ((2048, 1024), "bf16", "ab", 1, False),
    "softmax f32 8×128256": ((8, 128256), "f32", "ab", 1, False),
    "softmax f32 1×128256": ((1, 128256), "f32", "ab", 1, False),
    "softmax f32 65536×10": ((65536, 10), "f32", "ab", 1, False),
    "softmax f32 8×21×64×64, along C": ((8, 21, 64, 64), "f32", "abcd", 1, False),
    "the same, channels last": ((8, 21, 64, 64), "f32", "acdb", 1, False),
    "softmax f32 2048², of columns": ((2048, 2048), "f32", "ab", 0, False),
    "log-softmax f32 256×4096": ((256, 4096), "f32", "ab", 1, True),
}
# name: (dims, type, layout, the axes that are reduced, algorithm)
REDUCTIONS = {
    "sum f32 4096², of rows": ((4096, 4096), "f32", "ab", (1,), "sum"),
    "sum f32 4096², of columns": ((4096, 4096), "f32", "ab", (0,), "sum"),
    "sum f32 1024², of all": ((1024, 1024), "f32", "ab", (0, 1), "sum"),
    "max bf16 2048×1024, of rows": ((2048, 1024), "bf16", "ab", (1,), "max"),
    "max f32 256×1024, of rows": ((256, 1024), "f32", "ab", (1,), "max"),
    "mean f32 16×2048×7×7, of H and W": ((16, 2048, 7, 7), "f32", "abcd", (2, 3), "mean"),
    "the same mean, channels last": ((16, 2048, 7, 7), "f32", "acdb", (2, 3), "mean"),
}
# name: (dims, dst's type, the length of a scale's group, the scales' type)
QUANTISING_NORMS = {
    "add + RMS norm bf16 → s8 per row 512×4096": ((512, 4096), "s8", 4096, "f32"),
    "the same → fp8 per 128": ((512, 4096), "f8_e4m3", 128, "f32"),
    "the same → MXFP8": ((512, 4096), "f8_e4m3", 32, "e8m0"),
}
# name: (dims, k)
TOPS = {
    "argmax f32 1×128256": ((1, 128256), 1),
    "top 50 f32 8×128256": ((8, 128256), 50),
    "top 8 f32 4096×128": ((4096, 128), 8),
}
# name: (dims, whether pairs are neighbours)
ROTARIES = {
    "rotary f32 32×512×128": ((1, 32, 512, 128), False),
    "the same, interleaved": ((1, 32, 512, 128), True),
}
# name: (the table's dims, its type, the rows that are picked)
GATHERS = {
    "gather 512 rows of f32 32000×2048": ((32000, 2048), "f32", 512),
    "the same of u4 in groups": ((32000, 2048), "u4", 512),
}


def arguments(pd):
    return {name: random(pd.desc(name), 4) for name in pd.args}


def norm(peer, isa, dims, src, dst, rms):
    attr, row = od.Attr({"dst": od.Scales()} if dst == "s8" else None), MD(dims[-1:], "f32")
    options = {"eps": EPS, "rms": rms, "gamma_md": row, "beta_md": None if rms else row}
    pd = od.layer_norm_pd(engine, MD(dims, src), MD(dims, dst), attr, impl=isa, **options)
    args = arguments(pd)
    if "dst_scales" in args:
        args["dst_scales"].write(np.full((1, 1), 0.125))
    return args["dst"], executor(pd, args), dict([peer.layer_norm(args, attr, EPS, rms)])


def softmax(peer, isa, dims, dtype, layout, axis, log):
    desc = MD(dims, dtype, layout)
    args = arguments(pd := od.softmax_pd(engine, desc, desc, axis=axis, log=log, impl=isa))
    return args["dst"], executor(pd, args), dict([peer.softmax(args, od.Attr(), axis, log)])


def reduction(peer, isa, dims, dtype, layout, axes, alg):
    kept = [1 if d in axes else n for d, n in enumerate(dims)]
    pd = od.reduction_pd(engine, *(MD(d, dtype, layout) for d in (dims, kept)), alg=alg, impl=isa)
    args = arguments(pd)
    return args["dst"], executor(pd, args), dict([peer.reduction(args, od.Attr(), alg)])


def beside_a_copy(peer, pd, args, size=None):
    """`size` is the bytes that are read and written. By default it is that of every argument."""
    half = MD([(size or sum(memory.desc.size for memory in args.values())) // 8], "f32")
    ends = {"src": random(half), "dst": random(half)}
    _, copy = peer.reorder(ends, od.Attr())
    return None, executor(pd, args), {"a copy": lambda ends=ends: copy()}


def quantising_norm(peer, isa, dims, dst, group, scales):
    attr = od.Attr({"dst": od.Scales(axes=(0, 1), groups=(1, group), dtype=scales, dynamic=True)})
    src = MD(dims, "bf16")
    options = {"rms": True, "gamma_md": MD(dims[-1:], "bf16"), "residual_md": src}
    pd = od.layer_norm_pd(engine, src, MD(dims, dst), attr, impl=isa, **options)
    return beside_a_copy(peer, pd, arguments(pd))


def top_k(peer, isa, dims, k):
    top = dims[0], k
    pd = od.top_k_pd(engine, MD(dims, "f32"), MD(top, "f32"), MD(top, "s64"), impl=isa)
    return beside_a_copy(peer, pd, arguments(pd))


def rotary(peer, isa, dims, interleaved):
    desc, table = MD(dims, "f32"), MD((dims[-2], dims[-1] // 2), "f32")
    pd = od.rotary_pd(engine, desc, table, desc, interleaved=interleaved, impl=isa)
    return beside_a_copy(peer, pd, arguments(pd))


def gather(peer, isa, dims, dtype, count):
    scales = {"src": od.Scales(axes=(0, 1), groups=(1, 128), dtype="f16")} if dtype == "u4" else {}
    table, dst = MD(dims, dtype), MD((count, dims[1]), "f32")
    pd = od.gather_pd(engine, table, MD((count,), "s64"), dst, od.Attr(scales), impl=isa)
    args = arguments(pd)
    args["indices"].write(rng.integers(0, dims[0], count))
    return beside_a_copy(peer, pd, args, dst.size + table.size * count // dims[0])


if __name__ == "__main__":
    rows = (norm, NORMS), (softmax, SOFTMAXES), (reduction, REDUCTIONS)
    others = (
        (quantising_norm, QUANTISING_NORMS),
        (top_k, TOPS),
        (rotary, ROTARIES),
        (gather, GATHERS),
    )
    compare(__doc__, rows + others, ONEDNN_ISA, "µs")
