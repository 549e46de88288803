"""The generated top-k, which takes every problem."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onedpy.backends.gpu.portable.builder import THREADS, WARP, KernelBuilder, power_of_two_for
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.portable.matmul import dequantized
from onedpy.backends.gpu.printer import Expr
from onedpy.execution.implementation import Step
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.indexing import TopK
from onedpy.primitives.operand import Operand

SHORT_ROW = 2048
"""A warp finds the largest elements of a row up to this length, and a block of a longer one."""
MAX_CACHED = 16
"""The most keys of a row that one thread keeps in registers."""
MAX_PART = MAX_CACHED * THREADS
"""A longer row is split, and a second launch picks among the best of each part."""
MAX_SPLIT_K = MAX_PART // 16


class GenericTopK(Generated[TopK]):
    def kernels(self, problem: TopK, scratch: Scratchpad) -> Sequence[Step]:
        (*outer, length), k = problem.src.desc.dims, problem.indices.dims[-1]
        if length <= MAX_PART:
            return [self._kernel(problem)]
        # A larger k books this too, since it must not need less scratch than a smaller one.
        desc = MemoryDesc([*outer, ceil_div(length, MAX_PART) * min(k, MAX_SPLIT_K)], "s32")
        candidates = Operand.book(scratch, "candidates", desc)
        if k > MAX_SPLIT_K:
            return [self._kernel(problem)]
        return [self._kernel(problem, into=candidates), self._kernel(problem, among=candidates)]

    def _kernel(
        self, problem: TopK, into: Operand | None = None, among: Operand | None = None
    ) -> Kernel:
        """It stores each part's best columns `into` an operand, or searches only `among` those."""
        builder, picks = KernelBuilder(self.device, problem), problem.indices
        (*outer, length), k = problem.src.desc.dims, builder.size("k", picks.dims[-1])
        locate_row, row = builder.locate_row(problem.src.desc)
        element, result = ([*row, Expr(name)] for name in ("column", "rank"))
        parts = ceil_div(length, MAX_PART) if into else 1
        searched = among.dims[-1] if among else length
        longest, groups = ceil_div(searched, parts), math.prod(outer) * parts
        threads = WARP if longest <= SHORT_ROW else THREADS
        column = builder.load_index(among, [*row, Expr("(place)")]) if among else "begin + (place)"
        stored = (into, [*row, Expr("part") * k + Expr("rank")]) if into else (picks, result)
        substitutions = {
            "groups": builder.size("groups", groups),
            "parts": builder.size("parts", parts) if into else 1,
            "searched": builder.size("searched", searched),
            "length": builder.size("length", length),
            "k": k,
            "locate_row": locate_row,
            "column_at_place": column,
            "src": dequantized(builder, problem.src, element, builder.real),
            "store_index": builder.store_code(*stored, "last_result"),
            "index": builder.load_index(picks, result),
            "epilogue": builder.stages(problem.epilogue, builder.loader(result)),
            "store": builder.store_code(problem.dst.data, result, builder.code()),
        }
        each = ceil_div(longest, threads)
        constants = {
            "THREADS_PER_GROUP": threads,
            "CACHED": power_of_two_for(each, MAX_CACHED) if each <= MAX_CACHED else 0,
            "KEY_BITS": 32 if builder.real == "float" else 64,
            "IS_INTEGER": int(builder.real == "i64"),
            "STORES_VALUES": int(not into),
            "SOFTMAX_OF_ALL": int(problem.softmax == "all"),
            "SOFTMAX_OF_TOP": int(problem.softmax == "top"),
        }
        blocks = ceil_div(groups * threads, THREADS)
        return builder.kernel("top_k", blocks, constants, substitutions, ["reduce.h"])
