"""The mma.sync family's attention: plans and fills in kernels/attention.cuh for many queries."""

from __future__ import annotations

from onedpy.backends.gpu.portable.attention import AT_KEY, AT_QUERY, AttentionSource
from onedpy.backends.gpu.portable.kernel import MAX_BLOCKS
from onedpy.backends.nvidia.attention import prefill
from onedpy.backends.nvidia.attention.implementation import TensorCoreAttention
from onedpy.backends.nvidia.attention.prefill import Prefill
from onedpy.backends.nvidia.attention.source import template
from onedpy.backends.nvidia.gemm.architecture import SWIZZLE_BYTES, WARPGROUP_SIZE
from onedpy.backends.nvidia.gemm.source import cuh
from onedpy.backends.nvidia.sm80 import copies
from onedpy.execution.implementation import Step
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.heads import Attention

MAX_TILE_ATOMS = 2
"""Heads of more swizzle atoms than this leave registers for tiles of only 32 keys."""


class AmpereAttention(TensorCoreAttention):
    name = "sm80"
    block_m = 64
    max_cluster = 1

    def can_load(self, desc: MemoryDesc) -> bool:
        return desc.strides is not None and copies.is_loadable(desc)

    def prefill(self, problem: Attention) -> Step:
        source = AttentionSource(self.device, problem)
        head_atoms, value_atoms = prefill.swizzle_atoms(problem)
        block_m, block_n = (
            self.block_m,
            64 if max(head_atoms, value_atoms) <= MAX_TILE_ATOMS else 32,
        )
        builder, substitutions = source.builder, prefill.placeholders(source, block_m)
        places = {"query": AT_QUERY, "key": AT_KEY, "value": AT_KEY}
        for (name, at), tensor in zip(places.items(), problem.inputs, strict=True):
            pointer, offset = builder.pointer(tensor.data), builder.offset(tensor.data, at)
            substitutions[f"{name}_address"] = f"{pointer} + u64({offset}) * sizeof(u16)"
        text = template(
            cuh("sm80", "instructions"), cuh("attention", "prefill"), cuh("sm80", "attention")
        )
        blocks = min(prefill.tiles(problem, block_m), MAX_BLOCKS)
        constants = prefill.constants(problem, block_m, block_n)
        kernel = source.kernel(
            "attention_prefill", blocks, WARPGROUP_SIZE, constants, substitutions, None, text
        )
        rows = head_atoms * block_m + (head_atoms + value_atoms) * block_n
        return Prefill(self.device, kernel.needing(shared_bytes=rows * SWIZZLE_BYTES))
