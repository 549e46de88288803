"""The comparisons: each is onedpy's time and a peer's, at some shapes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.nvidia import peers
from benchmarks.nvidia.layers import Layer, expert_ends
from benchmarks.nvidia.schemes import (
    ASYMMETRIC,
    BARE_W8A8,
    BF16_BIAS,
    BF16_EXPERTS,
    COLUMN_MAJOR_BLOCKS,
    DEFAULT_TYPES,
    FP8,
    FP8_BLOCKS,
    FP8_EXPERTS,
    MXFP4,
    MXFP8,
    NVFP4,
    REQUANTISED,
    SWIGLU,
    TO_BLOCKS,
    TO_MX,
    W4A8,
    W4A16,
    W4A16_BY_32,
    W4A16_EXPERTS,
    W8A8,
    W8A16,
)

# M, N, K
DECODE = [(1, 4096, 4096), (16, 14336, 4096)]
MIDDLE = [(128, 4096, 4096)]
LARGE = [(512, 4096, 4096), (4096, 4096, 4096), (4096, 14336, 4096), (8192, 8192, 8192)]
SHAPES = DECODE + MIDDLE + LARGE
CUBE = (4096, 4096, 4096)
SERVING = [*DECODE, (64, 14336, 4096), (256, 14336, 4096), (777, 6144, 4096), CUBE]


@dataclass(frozen=True)
class Row:
    name: str
    layer: Layer
    peer_name: str
    peer: Callable | Layer  # a time from M, N and K, or another of onedpy's layers
    shapes: list


def reading(bits):
    """Of weights that take so many bits each, their scales and zero points included."""
    return lambda m, n, k: peers.read(int(n * k * bits / 8))


def reading_experts(bits):
    """Of those that have rows."""
    return lambda m, n, k: reading(bits)(m, n * len(set(expert_ends(m, 8)) - {0}), k)


def aligned(m, n, k):
    return peers.cublaslt_s8(*(-(-dim // 16) * 16 for dim in (m, n, k)))


S8, FP8_PEER, LINEAR = "bare cuBLASLt s8 → s32", "bare cuBLASLt fp8", "bare bf16 `F.linear`"
READ, BLOCKS = "reading the weights", "fp8, 1×128 and 128×128 scales"
ACTIVE, FEW_ROWS = "reading the active experts", [(16, 4096, 4096)]
ODD = [(4099, 4099, 4096), (17, 50257, 768)]
W4_BITS, MX_BITS = 4 + (16 + 4) / 128, 4 + 8 / 32
BATCHES = [(32, 14336, 4096), SERVING[2]]
ROWS = [
    Row("W8A8 + scales + bias + GELU", W8A8, S8, peers.cublaslt_s8, SHAPES),
    Row("… u8 src with zero points", ASYMMETRIC, S8, peers.cublaslt_s8, SHAPES),
    Row("… requantised to s8", REQUANTISED, S8, peers.cublaslt_s8, SHAPES),
    Row("… to fp8 with MX scales", TO_MX, S8, peers.cublaslt_s8, [DECODE[1], CUBE]),
    Row("… to fp8 with 1×128 scales", TO_BLOCKS, S8, peers.cublaslt_s8, [DECODE[1], CUBE]),
    Row("W8A8 + scales + bias + GELU", W8A8, f"{S8}, dims rounded up to 16", aligned, ODD),
    Row("fp8 row-wise + bias + GELU", FP8, FP8_PEER, peers.cublaslt_fp8, SHAPES),
    Row(BLOCKS, COLUMN_MAJOR_BLOCKS, READ, reading(8), DECODE),
    Row(BLOCKS, COLUMN_MAJOR_BLOCKS, "cuBLASLt's", peers.cublaslt_fp8_blocks, SHAPES[1:]),
    Row("… with row-major scales", FP8_BLOCKS, "cuBLASLt's", peers.cublaslt_fp8_blocks, SHAPES[1:]),
    Row("MXFP8 × MXFP8", MXFP8, LINEAR, peers.linear, LARGE),
    Row("W4A16, groups of 128, zero points", W4A16, READ, reading(W4_BITS), DECODE + BATCHES),
    Row("W4A16, f32 scales, s32 zero points", DEFAULT_TYPES, READ, reading(4 + 64 / 128), DECODE),
    Row("W4A16, groups of 32", W4A16_BY_32, READ, reading(4 + (16 + 4) / 32), DECODE),
    Row("W4A16, groups of 128, zero points", W4A16, LINEAR, peers.linear, SHAPES),
    Row("MXFP4 weights", MXFP4, READ, reading(MX_BITS), DECODE),
    Row("MXFP4 weights", MXFP4, LINEAR, peers.linear, SHAPES),
    Row("NVFP4 weights", NVFP4, READ, reading(4 + 8 / 16), DECODE),
    Row("s8 × 4 bits", W4A8, READ, reading(4 + 16 / 128), SERVING[:3]),
    Row("s8 × 4 bits", W4A8, "onedpy's W8A8", BARE_W8A8, SERVING),
    Row("W8A16", W8A16, READ, reading(8), DECODE),
    Row("bf16 `silu(x @ w) * up`", SWIGLU, LINEAR, peers.linear, [DECODE[1], LARGE[2]]),
    Row(
        "bf16 + bias",
        BF16_BIAS,
        "`F.linear` with bias",
        partial(peers.linear, with_bias=True),
        SHAPES,
    ),
    Row("8 uneven experts, bf16", BF16_EXPERTS, LINEAR, peers.linear, [CUBE]),
    Row("8 uneven experts, fp8", FP8_EXPERTS, FP8_PEER, peers.cublaslt_fp8, [CUBE]),
    Row("8 uneven experts, W4A16", W4A16_EXPERTS, "onedpy's dense W4A16", W4A16, [CUBE]),
    Row("8 uneven experts, bf16", BF16_EXPERTS, ACTIVE, reading_experts(16), FEW_ROWS),
    Row("8 uneven experts, fp8", FP8_EXPERTS, ACTIVE, reading_experts(8), FEW_ROWS),
    Row("8 uneven experts, W4A16", W4A16_EXPERTS, ACTIVE, reading_experts(W4_BITS), FEW_ROWS),
]
RUNTIME_ROWS = [
    Row(f"{name}, runtime M", replace(layer, runtime_m=True), "static M", layer, SHAPES[:5])
    for name, layer in [("W8A8", W8A8), ("W4A16", W4A16)]
]
