"""Hopper's attention: plans, fills in and launches kernels/attention.cuh for many queries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onedpy.backends.gpu.portable.attention import BATCH, HEAD, KV_HEAD, AttentionSource
from onedpy.backends.nvidia.attention import prefill
from onedpy.backends.nvidia.attention.implementation import TensorCoreAttention
from onedpy.backends.nvidia.attention.prefill import ATOM_COLUMNS, Prefill
from onedpy.backends.nvidia.attention.source import template
from onedpy.backends.nvidia.device import HOPPER_CLUSTER
from onedpy.backends.nvidia.gemm.architecture import SWIZZLE_BYTES, WARPGROUP_SIZE
from onedpy.backends.nvidia.gemm.source import cuh
from onedpy.backends.nvidia.sm90 import tensor_map, wgmma
from onedpy.backends.nvidia.sm90.tensor_map import MAP_ALIGNMENT, MAP_WORDS, TmaTensor
from onedpy.execution.implementation import Addresses, Step
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.heads import Attention
from onedpy.primitives.operand import Operand
from onedpy.runtime.launch import Block, Launch

WARPGROUPS = 2
"""These are the consumers. The producer takes one more."""
STAGES = 2
BARRIER_BYTES = 128
MAX_TILE_ATOMS = 2
"""Heads of more swizzle atoms than this leave room for tiles of only 64 keys."""


@dataclass(frozen=True)
class TmaPrefill(Step):
    """A kernel whose first parameter is the tensor maps of its query, key and value."""

    prefill: Prefill
    inputs: Sequence[tuple[Operand, int]]
    """Each has the rows of its TMA box."""

    def prepare(self, *, wait: bool = True) -> None:
        self.prefill.prepare(wait=wait)

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        maps = Block([0] * MAP_WORDS * len(self.inputs), MAP_ALIGNMENT)
        launches = [
            tensor_map.encode(
                maps.at(i * MAP_WORDS), addresses[o.name], TmaTensor.of_src(o.desc), n
            )
            for i, (o, n) in enumerate(self.inputs)
        ]
        return [*launches, *self.prefill.launches(addresses, maps.at())]


class HopperAttention(TensorCoreAttention):
    name = "sm90"
    block_m = 128
    max_cluster = HOPPER_CLUSTER

    def can_load(self, desc: MemoryDesc) -> bool:
        return tensor_map.is_addressable(desc)

    def prefill(self, problem: Attention) -> Step:
        source, half = AttentionSource(self.device, problem), problem.src.dtype
        head_atoms, value_atoms = prefill.swizzle_atoms(problem)
        block_m, block_n = (
            self.block_m,
            128 if max(head_atoms, value_atoms) <= MAX_TILE_ATOMS else 64,
        )
        substitutions = prefill.placeholders(source, block_m)
        for name, tensor in zip(("query", "key", "value"), problem.inputs, strict=True):
            strides = enumerate(TmaTensor.of_src(tensor.desc).batch_strides)
            per_batch, per_head = (source.builder.size((name, d), stride) for d, stride in strides)
            head = HEAD if name == "query" else KV_HEAD
            substitutions[f"{name}_plane"] = BATCH * per_batch + head * per_head
        constants = prefill.constants(problem, block_m, block_n)
        constants |= {"WARPGROUPS": WARPGROUPS, "WARPGROUP_SIZE": WARPGROUP_SIZE}
        constants |= {"HAS_LENGTHS": int(bool(problem.key_lengths))}
        text = template(
            cuh("sm90", "instructions"),
            wgmma.half_product("score_mma", half, block_n, is_second=False),
            wgmma.half_product("sum_mma", half, value_atoms * ATOM_COLUMNS, is_second=True),
            cuh("attention", "prefill"),
            cuh("sm90", "attention"),
        )
        blocks = min(prefill.tiles(problem, block_m), self.device.multiprocessors)
        threads = WARPGROUP_SIZE * (WARPGROUPS + 1)
        kernel = source.kernel(
            "attention_prefill", blocks, threads, constants, substitutions, None, text
        )
        rows = head_atoms * block_m + STAGES * (head_atoms + value_atoms) * block_n
        sized = kernel.needing(shared_bytes=rows * SWIZZLE_BYTES + BARRIER_BYTES)
        inputs = zip((t.data for t in problem.inputs), (block_m, block_n, block_n), strict=True)
        return TmaPrefill(Prefill(self.device, sized), tuple(inputs))
