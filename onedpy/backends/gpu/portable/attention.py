"""The generated attention, which takes every problem, and the parts that all its kernels share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import Box, IndexBit, run_bits
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    ZERO,
    KernelBuilder,
    declare,
    kernel_source,
    power_of_two_for,
)
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.portable.matmul import dequantized
from onedpy.backends.gpu.printer import Expr, encode
from onedpy.execution.implementation import Step
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.heads import MAX_HEAD_SIZE, Attention
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise

KEY_TILE = 128
"""The generic kernel's threads, each of which scores one key."""
MAX_ROWS = 8
MAX_QUERY_ELEMENTS = 2048
"""The room in shared memory for a block's queries."""
BUSY_BLOCKS = 512
"""Keys are split until there are so many blocks."""
MAX_SPLITS = 64

BATCH, HEAD, KV_HEAD, QUERY, KEY, COLUMN = map(
    Expr, ("batch", "head", "kv_head", "query", "key", "column")
)
AT_QUERY, AT_KEY = (BATCH, HEAD, QUERY, COLUMN), (BATCH, KV_HEAD, KEY, COLUMN)


def box_size(tensor: Quantized) -> int:
    """The most elements of a head that can be one box."""
    return 1 << len(run_bits(-1, tensor.dtype, tensor.desc.dims[-1]))


def row_tiles(problem: Attention, rows: int) -> int:
    """How many tiles of so many rows there are, in all the batches and heads."""
    batches, kv_heads = problem.key.desc.dims[:2]
    return batches * kv_heads * ceil_div(problem.rows, rows)


class Splits(NamedTuple):
    """The results of each split of the keys, [B, H, Sq, splits, Dv + 2].

    A row has its sums, and then its largest score and its total.
    """

    results: Operand

    @classmethod
    def book(cls, problem: Attention, splits: int, scratch: Scratchpad) -> Splits | None:
        """None for one split. More rows need fewer splits, so the booking has room for the most."""
        *rows, columns = problem.dst.desc.dims
        desc = MemoryDesc([*rows, splits, columns + 2], problem.arithmetic.value)
        room = min(math.prod(rows) * MAX_SPLITS, 2 * BUSY_BLOCKS * MAX_ROWS) * (columns + 2)
        name = scratch.book("splits", desc.dtype.nbytes(room))
        return cls(Operand(name, desc)) if splits > 1 else None

    def places(self, builder: KernelBuilder) -> dict[str, list[Expr]]:
        columns = builder.size("value_size", self.results.dims[-1] - 2)
        offsets = {"sum": COLUMN, "largest": columns, "total": columns + 1}
        return {name: [*AT_QUERY[:3], Expr("split"), at] for name, at in offsets.items()}

    def merge(self, device: KernelDevice, problem: Attention) -> Kernel:
        source, dims = AttentionSource(device, problem), problem.dst.desc.dims
        builder = source.builder
        unravel, index = builder.unravel("at", dict(reversed(list(enumerate(dims)))), len(dims))
        substitutions = {
            "elements": builder.size("elements", math.prod(dims)),
            "locate_element": f"{unravel}\n{declare(AT_QUERY, index)}",
            "splits": builder.size("splits", self.results.dims[-2]),
        }
        for name, place in self.places(builder).items():
            substitutions[f"split_{name}"] = builder.loader(place)(self.results)
        blocks = ceil_div(math.prod(dims), THREADS)
        return source.kernel("attention_merge", blocks, THREADS, {}, substitutions)


class AttentionSource:
    """Fills in the placeholders that attention's kernels share.

    They name an element by the variables batch, head or kv_head, query or key, and column.
    """

    def __init__(self, device: KernelDevice, problem: Attention) -> None:
        self.problem = problem
        self.builder = KernelBuilder(device, problem)

    def box(self, tensor: Quantized, at: Sequence[Expr], size: int) -> Box:
        """A box of `size` neighbouring elements of a head, which is a power of two."""
        bits = [IndexBit(len(at) - 1, place) for place in range(size.bit_length() - 1)]
        return Box(self.builder, Elementwise(src=tensor, dst=self.problem.dst), bits, at)

    def keys(self, load: str = "load_32") -> str:
        """The batch's `Keys`. Its length is read by the function `load`."""
        builder, problem, lengths = self.builder, self.problem, self.problem.key_lengths
        capacity = builder.size("capacity", problem.key.desc.dims[2])
        queries = builder.size("queries", problem.src.desc.dims[2])
        length, window = str(capacity), builder.size("window", problem.window or 0)
        if lengths:
            offset = builder.offset(lengths, [BATCH, ZERO, ZERO, ZERO])
            length = f"{load}({builder.pointer(lengths)}, {offset})"
        return f"keys_of((int){length}, {capacity}, {queries}, {window})"

    def scores(self) -> dict[str, object]:
        """$keys, and $score, which is that of the variable `product` with its mask."""
        builder, problem = self.builder, self.problem
        score = problem.score(builder.math, Expr("product", builder.real))
        if problem.mask:
            score += builder.loader([BATCH, HEAD, QUERY, KEY])(problem.mask)
        return {"keys": self.keys(), "score": score}

    def blocks_of_rows(self, rows: int, parts: int) -> dict[str, object]:
        """The placeholders of kernels/attention_locate.c."""
        sizes = {
            "parts": parts,
            "row_tiles": ceil_div(self.problem.rows, rows),
            "kv_heads": self.problem.key.desc.dims[1],
            "rows": self.problem.rows,
            "group": self.problem.group,
        }
        return {name: self.builder.size(name, size) for name, size in sizes.items()}

    def sink_weight(self) -> Expr | int:
        if not self.problem.sinks:
            return 0
        return Expr(f"exp({self.builder.loader(AT_QUERY)(self.problem.sinks)} - largest)")

    def kernel(
        self,
        name: str,
        blocks: int,
        threads: int,
        constants: Mapping[str, object],
        substitutions: Mapping[str, object],
        splits: Splits | None = None,
        template: str = "",
    ) -> Kernel:
        """A kernel whose $store_result goes to `splits`, or else through the epilogue to dst."""
        builder, problem = self.builder, self.problem
        result: dict[str, object] = dict.fromkeys(("store_sum", "store_largest", "store_total"), "")
        if splits:
            for field, place in splits.places(builder).items():
                code = encode(Expr(field, builder.real), splits.results.dtype)
                result[f"store_{field}"] = builder.store_code(splits.results, place, code)
        result |= {
            "sink_weight": self.sink_weight(),
            "epilogue": builder.stages(problem.epilogue, builder.loader(AT_QUERY)),
            "store": builder.store_code(problem.dst.data, AT_QUERY, builder.code()),
        }
        flags = {
            "IS_CAUSAL": bool(problem.causal),
            "IS_TOP_LEFT": problem.causal == "top_left",
            "HAS_WINDOW": bool(problem.window),
            "STORES_PARTS": bool(splits),
        }
        text = template or kernel_source(f"{name}.c")
        text = text.replace("$locate_block", kernel_source("attention_locate.c"))
        text = text.replace("$store_result", kernel_source("attention_result.c"))
        constants = {**{flag: int(is_set) for flag, is_set in flags.items()}, **constants}
        substitutions = {**result, **substitutions}
        return builder.kernel(
            name, blocks, constants, substitutions, ["attention.h"], threads, text
        )


class GenericAttention(Generated[Attention]):
    def kernels(self, problem: Attention, scratch: Scratchpad) -> Sequence[Step]:
        source = AttentionSource(self.device, problem)
        builder, (*_, keys, head_size) = source.builder, problem.key.desc.dims
        value_size = problem.value.desc.dims[-1]
        room = power_of_two_for(max(head_size, value_size, KEY_TILE), MAX_HEAD_SIZE)
        rows = power_of_two_for(problem.rows, min(MAX_ROWS, MAX_QUERY_ELEMENTS // room))
        tiles, parts, splits = row_tiles(problem, rows), 1, None
        if keys > KEY_TILE and not problem.attr.batch_invariant:
            parts = min(ceil_div(BUSY_BLOCKS, tiles), ceil_div(keys, KEY_TILE), MAX_SPLITS)
            splits = Splits.book(problem, parts, scratch)
        box = source.box(problem.key, AT_KEY, box_size(problem.key))
        substitutions = {
            **source.blocks_of_rows(rows, parts),
            **source.scores(),
            "head_size": builder.size("head_size", head_size),
            "value_size": builder.size("value_size", value_size),
            "query": dequantized(builder, problem.src, AT_QUERY, builder.real),
            "load_key": box.load(),
            "value": dequantized(builder, problem.value, AT_KEY, builder.real),
        }
        constants = {"ROWS": rows, "BOX": box.size, "HEAD_SIZE": room, "COLUMNS": room // KEY_TILE}
        first = source.kernel(
            "attention", tiles * parts, KEY_TILE, constants, substitutions, splits
        )
        return [first, splits.merge(self.device, problem)] if splits else [first]
