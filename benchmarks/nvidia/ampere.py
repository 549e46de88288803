"""Times the kernels that cards other than Hopper get, beside peers with the same instructions.

python -m benchmarks.nvidia.ampere
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

import onedpy as od
from benchmarks import layers
from benchmarks.nvidia import ampere_triton, fused, fused_vllm, peers, schemes
from benchmarks.nvidia.layers import Run
from benchmarks.nvidia.rows import CUBE, DECODE, LINEAR, MX_BITS, READ, SERVING, Row, reading
from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result, label, print_table

MARLIN = fused.Peer("Marlin", fused_vllm.marlin)
TRITON = "Triton's bare int8 GEMM on `mma.sync`"
W8A8, W4_BITS = "W8A8 + scales + bias + GELU", 4 + 16 / 128
FEW_ROWS = [*DECODE, (16, 4096, 4096), (1, 4096, 14336)]
COL32 = replace(schemes.W8A8, layouts="col32_2r_4r4:Ab32a:Ab32a")
EXPERTS = replace(schemes.BF16_EXPERTS, experts=64)
ROWS = [
    Row("W4A16", schemes.SYMMETRIC, READ, reading(W4_BITS), FEW_ROWS),
    Row("W4A16", schemes.SYMMETRIC, MARLIN.name, MARLIN, SERVING),
    Row(W8A8, schemes.W8A8, READ, reading(8), FEW_ROWS),
    Row(W8A8, schemes.W8A8, TRITON, ampere_triton.bare_s8, [CUBE]),
    Row("… in the col32 orders", COL32, TRITON, ampere_triton.bare_s8, [CUBE]),
    Row("64 experts, bf16", EXPERTS, fused.GROUPED_MM.name, fused.GROUPED_MM, [(1536, 1408, 2048)]),
    Row("W8A16", schemes.W8A16, READ, reading(8), DECODE),
    Row("MXFP4 weights", schemes.MXFP4, READ, reading(MX_BITS), DECODE),
    Row("s8 × 4 bits", schemes.W4A8, READ, reading(W4_BITS), DECODE),
    Row("s8 × 4 bits", schemes.W4A8, TRITON, ampere_triton.bare_s8, [CUBE]),
    Row("fp8 row-wise + bias + GELU", schemes.FP8, READ, reading(8), DECODE),
    Row("fp8 row-wise + bias + GELU", schemes.FP8, LINEAR, peers.linear, [CUBE]),
]
PORTABLE_SHAPES = [DECODE[0], (1, 14336, 4096)]
PORTABLE_ROWS = [
    Row("W4A16", schemes.SYMMETRIC, READ, reading(W4_BITS), PORTABLE_SHAPES),
    Row("W8A16", schemes.W8A16, READ, reading(8), PORTABLE_SHAPES),
]
WORK = [*(("sm80", row) for row in ROWS), *(("gemv", row) for row in PORTABLE_ROWS)]


def results(stream):
    for impl, row in WORK:
        for shape in row.shapes:
            run = Run(row.layer, stream, shape, impl)
            is_fused = isinstance(row.peer, fused.Peer)
            peer = fused.outcome(row.peer, run) if is_fused else row.peer(*shape)
            name, ours = f"`{impl}`, {row.name}, {label(shape)}", device_us(run.calls())
            if isinstance(peer, str):
                yield Result(name, f"{row.peer_name}: {peer}", ours, None)
            else:
                yield Result(name, row.peer_name, ours, peer)
    yield from layers.decode(stream, "sm80")
    yield from layers.prefill(stream, "sm80")


def main():
    engine = od.Engine("cuda")
    print(engine.name, engine.versions() | fused.versions())
    with ThreadPoolExecutor() as pool:
        pds = (row.layer.pd(engine, *shape, impl) for impl, row in WORK for shape in row.shapes)
        list(pool.map(lambda pd: pd.create(), pds))
    with torch.cuda.stream(torch.cuda.Stream()):
        print_table(results(od.Stream(engine, torch.cuda.current_stream())))


if __name__ == "__main__":
    main()
