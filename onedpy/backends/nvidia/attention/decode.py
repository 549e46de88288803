"""Plans and fills in kernels/decode.cuh."""

from __future__ import annotations

from collections.abc import Sequence

from onedpy.backends.gpu.portable.attention import (
    AT_KEY,
    AT_QUERY,
    BUSY_BLOCKS,
    MAX_ROWS,
    MAX_SPLITS,
    AttentionSource,
    Splits,
    box_size,
    row_tiles,
)
from onedpy.backends.gpu.portable.builder import WARP, power_of_two_for
from onedpy.backends.gpu.printer import Expr
from onedpy.backends.nvidia.attention.source import template
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.gemm.source import cuh
from onedpy.execution.implementation import Step
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.heads import Attention
from onedpy.primitives.operand import Quantized

KEY_TILE = 16
QUADS = 8
MIN_KEY_BOX = 4
"""A lane gives one mma.sync so many elements of a key."""
WARPS = 8
BLOCKS_PER_SM = 2
WIDE_HEAD = 128
"""A wider head has half the warps, for want of registers and of shared memory."""
LONG_KEYS, LONG_KEYS_WITHOUT_CLUSTERS = 4096, 512
"""More keys than this are worth more blocks than a cluster, and the launch that merges them."""
UNEVEN_WAVES = 4
"""With fewer waves of blocks than this, a partial last wave would leave the card idle for long."""


def splits_keys(problem: Attention, max_cluster: int) -> bool:
    """Whether it books scratch for the results of several clusters."""
    limit = LONG_KEYS if max_cluster > 1 else LONG_KEYS_WITHOUT_CLUSTERS
    return problem.key.desc.dims[2] > limit


def steps(
    device: CudaDevice, problem: Attention, max_cluster: int, scratch: Scratchpad
) -> Sequence[Step]:
    source, keys = AttentionSource(device, problem), problem.key.desc.dims[2]
    head_size, value_size = (int(t.desc.dims[-1]) for t in (problem.key, problem.value))
    warps = WARPS if max(head_size, value_size) <= WIDE_HEAD else WARPS // 2
    tiles, slots = row_tiles(problem, MAX_ROWS), BLOCKS_PER_SM * device.multiprocessors
    wanted = slots // tiles or ceil_div(UNEVEN_WAVES * slots, tiles)
    useful = ceil_div(keys, warps * KEY_TILE)
    cluster = power_of_two_for(min(wanted // 2 + 1, useful), max_cluster)
    count, splits = 1, None
    if splits_keys(problem, max_cluster):
        count = max(min(min(wanted, useful) // cluster, BUSY_BLOCKS // tiles, MAX_SPLITS), 1)
        splits = Splits.book(problem, count, scratch)

    key_box, per_quad = box_size(problem.key), ceil_div(value_size, QUADS)
    value_box = max(power_of_two_for(per_quad, box_size(problem.value)), 2)
    substitutions = {
        **source.blocks_of_rows(MAX_ROWS, cluster * count),
        **source.scores(),
        "early_keys": source.keys(load="peek_32"),
        "load_query": _load_pairs(source, problem.src, key_box, AT_QUERY),
        "load_key": _load_pairs(source, problem.key, key_box, AT_KEY),
        "load_value": _load_pairs(source, problem.value, value_box, AT_KEY),
    }
    constants = {
        "HALF": f'"{problem.src.dtype}"',
        "HEAD_SIZE": head_size,
        "VALUE_SIZE": value_size,
        "KEY_BOX": key_box,
        "VALUE_BOX": value_box,
        "ROWS": MAX_ROWS,
        "CLUSTER": cluster,
        "BLOCKS_PER_SM": BLOCKS_PER_SM,
    }
    blocks, text = tiles * cluster * count, template(cuh("attention", "decode"))
    first = source.kernel(
        "attention_decode", blocks, warps * WARP, constants, substitutions, splits, text
    ).needing(cluster=cluster)
    return [first, splits.merge(device, problem)] if splits else [first]


def _load_pairs(source: AttentionSource, tensor: Quantized, size: int, at: Sequence[Expr]) -> str:
    """Statements that fill `pairs` with `size` elements of a head, in the query's type."""
    box = source.box(tensor, at, size)
    is_stored_so = tensor.is_bare and tensor.dtype is source.problem.src.dtype
    if is_stored_so and box.vector(tensor.data):
        return box.load_codes(tensor.data, "pairs")
    return (
        f"float values[{size}];\n{box.load()}UNROLL for (int i = 0; i < {size // 2}; ++i) "
        "pairs[i] = pack(values[2 * i], values[2 * i + 1]);"
    )
