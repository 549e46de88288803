"""A bare int8 GEMM in Triton, held to mma.sync. It stores bf16, as the fused layer does."""

import os
from functools import cache, partial

import torch
import triton
import triton.language as tl

from benchmarks.nvidia.fused_triton import Tiling, corner
from benchmarks.nvidia.layers import random
from benchmarks.nvidia.timing import device_us, rotated

TILINGS = [
    Tiling(128, 128, 128, 4, 3),
    Tiling(128, 128, 64, 4, 4),
    Tiling(128, 256, 64, 8, 4),
    Tiling(128, 256, 128, 8, 3),
    Tiling(256, 128, 128, 8, 3),
]


@triton.jit
def _s8(src, weights, dst, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    row, column = corner(tl.program_id(0), m, n, ROWS, COLUMNS)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    left = src + rows[:, None] * k + tl.arange(0, DEPTH)[None, :]
    right = weights + columns[None, :] * k + tl.arange(0, DEPTH)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    for _ in range(k // DEPTH):
        sums = tl.dot(tl.load(left), tl.load(right), sums, out_dtype=tl.int32)
        left, right = left + DEPTH, right + DEPTH
    tl.store(dst + rows[:, None] * n + columns[None, :], sums.to(tl.bfloat16))


@cache
def bare_s8(m, n, k):
    """The time in its best tiling. Every dim must be a multiple of 256."""
    os.environ["DISABLE_MMA_V3"] = "1"
    (src, src_values), (weights, weights_values) = random((m, k), "s8"), random((n, k), "s8")
    dst, times = torch.empty(m, n, dtype=torch.bfloat16, device="cuda"), []
    for rows, columns, depth, warps, stages in TILINGS:
        launch = partial(_s8[m // rows * n // columns,], num_warps=warps, num_stages=stages)
        calls = [
            partial(launch, src, w, dst, m, n, k, rows, columns, depth) for w in rotated(weights)
        ]
        assert "wgmma" not in calls[0]().asm["ptx"]
        torch.testing.assert_close(dst.float(), src_values @ weights_values.T, rtol=2**-7, atol=64)
        times.append(device_us(calls))
    return min(times)
