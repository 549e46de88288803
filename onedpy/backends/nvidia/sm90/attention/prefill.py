"""Plans, fills in and launches prefill.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onedpy.backends.gpu.portable.attention import AT_QUERY, BATCH, HEAD, KV_HEAD, AttentionSource
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.launch import Grid, kernel_launch
from onedpy.backends.nvidia.sm90 import tensor_map, wgmma
from onedpy.backends.nvidia.sm90.attention.source import WARPGROUPS, template
from onedpy.backends.nvidia.sm90.tensor_map import (
    MAP_ALIGNMENT,
    MAP_WORDS,
    SWIZZLE_BYTES,
    TmaTensor,
)
from onedpy.execution.implementation import Addresses, Step, dispatch
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.heads import Attention
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.runtime.launch import Block, Launch

BLOCK_M = 128
THREADS = 128 * (WARPGROUPS + 1)
ATOM_COLUMNS = SWIZZLE_BYTES // 2
ALIGNED_COLUMNS = tensor_map.STRIDE_UNIT // 2
STAGES = 2
BARRIER_BYTES = 128
MAX_TILE_ATOMS = 2
"""Heads of more swizzle atoms than this leave room for tiles of only 64 keys."""
MIN_FOLDED_SCALE = 2.0**-100
"""A scale can wait until the exponent only if it keeps the order of scores, and −∞ as it is."""
SECTION_BYTES = 24 << 20
"""The keys and values of the heads that are worked on together, which should stay in L2."""


@dataclass(frozen=True)
class Prefill(Step):
    """A kernel whose first parameter is the tensor maps of its query, key and value."""

    kernel: Kernel
    inputs: Sequence[tuple[Operand, int]]
    """Each has the rows of its TMA box."""

    def prepare(self, *, wait: bool = True) -> None:
        self.kernel.device.prepare([self.kernel.source], wait=wait)

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        kernel, maps = self.kernel, Block([0] * MAP_WORDS * len(self.inputs), MAP_ALIGNMENT)
        launches = [
            tensor_map.encode(
                maps.at(i * MAP_WORDS), addresses[o.name], TmaTensor.of_src(o.desc), n
            )
            for i, (o, n) in enumerate(self.inputs)
        ]
        words = Block([*kernel.arguments.pointers(addresses), *kernel.arguments.numbers(), 0])
        parameters = [maps.at(), *map(words.at, range(len(words.words)))]
        grid = Grid(kernel.blocks, kernel.threads, kernel.source.shared_bytes)
        return [*launches, kernel_launch(kernel.device.function(kernel.source), grid, parameters)]


def tiles(problem: Attention) -> int:
    batches, heads, queries, _ = problem.src.desc.dims
    return batches * heads * ceil_div(queries, BLOCK_M)


def steps(device: CudaDevice, problem: Attention, scratch: Scratchpad) -> Sequence[Step]:
    """An input that TMA cannot read in the query's type is first copied into scratch."""
    before: list[Step] = []

    def readable(tensor: Quantized) -> Quantized:
        is_ready = tensor.is_bare and tensor.dtype is problem.src.dtype
        if is_ready and tensor_map.is_addressable(tensor.desc):
            return tensor
        *rows, columns = dims = tensor.desc.dims
        whole = MemoryDesc([*rows, round_up(columns, ALIGNED_COLUMNS)], problem.src.dtype)
        name = scratch.book(tensor.data.name, whole.size)
        copy = Quantized(Operand(name, MemoryDesc(dims, whole.dtype, strides=whole.strides)))
        nested = scratch.nested(tensor.data.name)
        before.extend(dispatch(device, Elementwise(src=tensor, dst=copy), nested))
        return copy

    query, key, value = map(readable, problem.inputs)
    return [*before, _kernel(device, replace(problem, src=query, key=key, value=value))]


def _kernel(device: CudaDevice, problem: Attention) -> Prefill:
    source, (batches, heads, queries, _) = AttentionSource(device, problem), problem.src.desc.dims
    builder, keys, half = source.builder, problem.key.desc.dims[2], problem.src.dtype
    head_size, value_size = (int(t.desc.dims[-1]) for t in (problem.key, problem.value))
    head_atoms, value_atoms = (ceil_div(size, ATOM_COLUMNS) for size in (head_size, value_size))
    block_n = 128 if max(head_atoms, value_atoms) <= MAX_TILE_ATOMS else 64
    folds_scale = problem.scale >= MIN_FOLDED_SCALE and not (problem.mask or problem.softcap)
    shared_heads = max(SECTION_BYTES // (keys * half.nbytes(head_size + value_size)), 1)
    sizes = {
        "heads": heads,
        "all_heads": batches * heads,
        "section": min(shared_heads * problem.group, batches * heads),
        "group": problem.group,
        "queries": queries,
        "query_tiles": ceil_div(queries, BLOCK_M),
        "capacity": keys,
    }
    substitutions = {
        **{name: builder.size(name, size) for name, size in sizes.items()},
        **source.scores(),
        "exponent_scale": epilogue.value(builder.math, problem.scale) if folds_scale else "1.0f",
        "store_box": source.box(problem.dst, AT_QUERY, 2).store(problem.dst, problem.stages),
    }
    for name, tensor in zip(("query", "key", "value"), problem.inputs, strict=True):
        strides = enumerate(TmaTensor.of_src(tensor.desc).batch_strides)
        per_batch, per_head = (builder.size((name, d), stride) for d, stride in strides)
        head = HEAD if name == "query" else KV_HEAD
        substitutions[f"{name}_plane"] = BATCH * per_batch + head * per_head
    constants = {
        "HALF": f'"{half}"',
        "HEAD_SIZE": head_size,
        "VALUE_SIZE": value_size,
        "HEAD_ATOMS": head_atoms,
        "VALUE_ATOMS": value_atoms,
        "BLOCK_N": block_n,
        "FOLDS_SCALE": int(folds_scale),
        "HAS_LENGTHS": int(bool(problem.key_lengths)),
    }
    instructions = wgmma.half_product("score_mma", half, block_n, is_second=False)
    instructions += wgmma.half_product("sum_mma", half, value_atoms * ATOM_COLUMNS, is_second=True)
    blocks, text = min(tiles(problem), device.multiprocessors), template("prefill", instructions)
    kernel = source.kernel(
        "attention_prefill", blocks, THREADS, constants, substitutions, None, text
    )
    rows = head_atoms * BLOCK_M + STAGES * (head_atoms + value_atoms) * block_n
    sized = kernel.needing(shared_bytes=rows * SWIZZLE_BYTES + BARRIER_BYTES)
    inputs = zip((t.data for t in problem.inputs), (BLOCK_M, block_n, block_n), strict=True)
    return Prefill(sized, tuple(inputs))
