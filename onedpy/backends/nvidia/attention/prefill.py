"""What the kernels for many queries share: their copied inputs, placeholders and launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onedpy.backends.gpu.portable.attention import AT_QUERY, AttentionSource
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.launch import Grid, kernel_launch
from onedpy.execution.implementation import Addresses, Step, dispatch
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.heads import Attention
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.runtime.launch import Address, Block, Launch

ALIGNED_COLUMNS = 8
"""Rows are loaded 16 bytes at a time."""
ATOM_COLUMNS = 64
"""The elements in a row of a swizzle atom."""
MIN_FOLDED_SCALE = 2.0**-100
"""A scale can wait until the exponent only if it keeps the order of scores, and −∞ as it is."""
SECTION_BYTES = 24 << 20
"""The keys and values of the heads that are worked on together, which should stay in L2."""


@dataclass(frozen=True)
class Prefill(Step):
    """A generated kernel with dynamic shared memory."""

    device: CudaDevice
    kernel: Kernel

    def prepare(self, *, wait: bool = True) -> None:
        self.device.prepare([self.kernel.source], wait=wait)

    def launches(self, addresses: Addresses, *leading: Address) -> Sequence[Launch]:
        """`leading` has the parameters that come before the generated ones."""
        device, kernel = self.device, self.kernel
        words = Block([*kernel.arguments.pointers(addresses), *kernel.arguments.numbers(), 0])
        parameters = [*leading, *map(words.at, range(len(words.words)))]
        shared_bytes = kernel.source.shared_bytes
        grid = Grid(kernel.blocks, kernel.threads, shared_bytes, device.overlaps_grids)
        return [kernel_launch(device.function(kernel.source), grid, parameters)]


def tiles(problem: Attention, block_m: int) -> int:
    batches, heads, queries, _ = problem.src.desc.dims
    return batches * heads * ceil_div(queries, block_m)


def swizzle_atoms(problem: Attention) -> tuple[int, int]:
    """How many swizzle atoms cover a head of the keys, and one of the values."""
    key, value = (int(t.desc.dims[-1]) for t in (problem.key, problem.value))
    return ceil_div(key, ATOM_COLUMNS), ceil_div(value, ATOM_COLUMNS)


def with_readable_inputs(
    device: CudaDevice,
    problem: Attention,
    can_load: Callable[[MemoryDesc], bool],
    scratch: Scratchpad,
) -> tuple[Attention, list[Step]]:
    """An input that the kernel cannot read in the query's type is first copied into scratch."""
    before: list[Step] = []

    def readable(tensor: Quantized) -> Quantized:
        is_ready = tensor.is_bare and tensor.dtype is problem.src.dtype
        if is_ready and can_load(tensor.desc):
            return tensor
        *rows, columns = dims = tensor.desc.dims
        whole = MemoryDesc([*rows, round_up(columns, ALIGNED_COLUMNS)], problem.src.dtype)
        name = scratch.book(tensor.data.name, whole.size)
        copy = Quantized(Operand(name, MemoryDesc(dims, whole.dtype, strides=whole.strides)))
        nested = scratch.nested(tensor.data.name)
        before.extend(dispatch(device, Elementwise(src=tensor, dst=copy), nested))
        return copy

    query, key, value = map(readable, problem.inputs)
    return replace(problem, src=query, key=key, value=value), before


def placeholders(source: AttentionSource, block_m: int) -> dict[str, object]:
    """What the snippets in kernels/ need."""
    problem, builder = source.problem, source.builder
    (batches, heads, queries, _), keys = problem.src.desc.dims, problem.key.desc.dims[2]
    both_sizes = sum(int(t.desc.dims[-1]) for t in (problem.key, problem.value))
    shared_heads = max(SECTION_BYTES // (keys * problem.src.dtype.nbytes(both_sizes)), 1)
    sizes = {
        "heads": heads,
        "all_heads": batches * heads,
        "section": min(shared_heads * problem.group, batches * heads),
        "group": problem.group,
        "queries": queries,
        "query_tiles": ceil_div(queries, block_m),
        "capacity": keys,
    }
    return {
        **{name: builder.size(name, size) for name, size in sizes.items()},
        **source.scores(),
        "exponent_scale": (
            epilogue.value(builder.math, problem.scale) if _folds_scale(problem) else "1.0f"
        ),
        "store_box": source.box(problem.dst, AT_QUERY, 2).store(problem.dst, problem.stages),
    }


def constants(problem: Attention, block_m: int, block_n: int) -> dict[str, object]:
    head_atoms, value_atoms = swizzle_atoms(problem)
    return {
        "HALF": f'"{problem.src.dtype}"',
        "HEAD_SIZE": int(problem.key.desc.dims[-1]),
        "VALUE_SIZE": int(problem.value.desc.dims[-1]),
        "HEAD_ATOMS": head_atoms,
        "VALUE_ATOMS": value_atoms,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "FOLDS_SCALE": int(_folds_scale(problem)),
    }


def _folds_scale(problem: Attention) -> bool:
    return problem.scale >= MIN_FOLDED_SCALE and not (problem.mask or problem.softcap)
