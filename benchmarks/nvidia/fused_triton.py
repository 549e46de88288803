"""W8A8 with scales, bias and GELU as one persistent Triton kernel that loads and stores by TMA."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.nvidia.timing import rotated_with

BAND = tl.constexpr(8)  # rows of tiles that are walked together, to share weights in L2


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


TILINGS = [Tiling(64, 64, 256, 4, 6), Tiling(128, 128, 128, 8, 5), Tiling(128, 256, 128, 8, 3)]


@triton.jit
def _gelu(x):
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], x.dtype, True, 1)
    return 0.5 * x * (1 + tanh)


@triton.jit
def corner(tile, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    band_tiles = BAND * tl.cdiv(n, COLUMNS)
    top, place = tile // band_tiles * BAND, tile % band_tiles
    height = tl.minimum(BAND, tl.cdiv(m, ROWS) - top)
    return (top + place % height) * ROWS, place // height * COLUMNS


@triton.jit(do_not_specialize=["m"])
def _w8a8(src, weights, dst, src_scales, weights_scales, bias, m, n, k):
    ROWS: tl.constexpr = src.block_shape[0]
    COLUMNS: tl.constexpr = weights.block_shape[0]
    DEPTH: tl.constexpr = src.block_shape[1]
    tiles = tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = corner(tile, m, n, ROWS, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.int32)
        for step in range(tl.cdiv(k, DEPTH)):
            left, right = src.load([row, step * DEPTH]), weights.load([column, step * DEPTH])
            sums = tl.dot(left, right.T, sums, out_dtype=tl.int32)
        rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
        result = sums.to(tl.float32) * tl.load(src_scales + rows, rows < m)[:, None]
        result *= tl.load(weights_scales + columns, columns < n)[None, :]
        result += tl.load(bias + columns, columns < n)[None, :]
        dst.store([row, column], _gelu(result).to(tl.bfloat16))


def calls(tiling, run):
    (m, n, k), (rows, columns, depth, warps, stages) = run.shape, tiling
    stored, dst, boxes = run.stored, torch.zeros_like(run.dst), TensorDescriptor.from_tensor
    src_boxes, dst_boxes = boxes(stored["src"], [rows, depth]), boxes(dst, [rows, columns])
    tiles = triton.cdiv(m, rows) * triton.cdiv(n, columns)
    blocks = min(tiles, torch.cuda.get_device_properties().multi_processor_count)
    launch = partial(_w8a8[blocks,], num_warps=warps, num_stages=stages)

    def call(weights, scales):
        launch(src_boxes, weights, dst_boxes, stored["src_scales"], scales, stored["bias"], m, n, k)
        return dst

    copies = rotated_with(stored["weights"], stored["weights_scales"])
    return [partial(call, boxes(weights, [columns, depth]), scales) for weights, scales in copies]
