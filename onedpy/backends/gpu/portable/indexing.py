"""The generated gather, top-k and route, which take every problem."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from onedpy.backends.gpu import printer
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import VECTOR_BITS, Box, IndexBit
from onedpy.backends.gpu.portable.builder import THREADS, WARP, ZERO, KernelBuilder
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.portable.matmul import dequantized
from onedpy.backends.gpu.printer import Expr
from onedpy.execution.implementation import Implementation, Step, dispatch
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.indexing import Gather, Route, TopK
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Elementwise, Problem

P = TypeVar("P", bound=Problem)

SHORT_ROW = 2048
"""A warp finds the largest elements of a row up to this length, and a block of a longer one."""
MAX_CACHED = 16
"""The most keys of a row that one thread of top-k keeps in registers."""
MAX_TERMS_IN_FLIGHT = 8
MAX_BATCH = 16
"""The choices that a thread of route loads at once. Their matches are a mask of 16 bits."""


class _WritesRows(Implementation[KernelDevice, P]):
    """A reorder follows the kernel if dst is anything but plain rows."""

    name = "generic"
    is_generic = True

    @abstractmethod
    def kernel(self, problem: P) -> Kernel: ...

    def schedule(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        last: list[Step] = []
        if not problem.writes_rows:
            problem, rest = problem.through_rows(scratch)
            last = dispatch(self.device, rest, scratch.nested("dst"))
        return last if problem.dst.desc.is_empty else [self.kernel(problem), *last]


class GenericGather(_WritesRows[Gather]):
    def kernel(self, problem: Gather) -> Kernel:
        builder, src, dst = KernelBuilder(self.device, problem), problem.src, problem.dst
        *outer, count, columns = dst.desc.dims
        longest = VECTOR_BITS // max(min(src.dtype.bits, dst.dtype.bits), 8)
        places = (p for p in range(longest.bit_length() - 1) if columns % (2 << p) == 0)
        bits = [IndexBit(dst.desc.rank - 1, place) for place in places]
        run, boxes = 1 << len(bits), columns >> len(bits)
        # One term is too little to have in flight, so a box gains a second run, a warp further on.
        has_two_runs = not problem.indices.varies(1) and boxes % (2 * WARP) == 0
        boxes //= 1 + has_two_runs
        start = Expr("t") % builder.size("boxes", boxes)
        if has_two_runs:
            start += start // WARP * WARP
            bits.append(IndexBit(dst.desc.rank - 1, (run * WARP).bit_length() - 1))
        i, j, row, column = map(Expr, ("i", "j", "row", "column"))
        lead = [ZERO] * len(outer)
        box = Box(builder, Elementwise(src=src, dst=dst), bits, [*lead, row, column])
        result = Box(builder, box.problem, bits, [*lead, i, column])
        factors = problem.factors
        substitutions = {
            "threads": builder.size("threads", count * boxes),
            "boxes": builder.size("boxes", boxes),
            "box_start": start * run,
            "terms": builder.size("terms", 0 if src.desc.is_empty else problem.indices.dims[1]),
            "rows": builder.size("rows", src.desc.dims[-2]),
            "index": _load_index(builder, problem.indices, [i, j]),
            "load_box": box.load(),
            "factor": builder.loader([i, j])(factors) if factors else 1,
            "store_box": result.store(dst, problem.stages),
        }
        blocks = ceil_div(count * boxes, THREADS)
        constants = {
            "BOX": box.size,
            "IS_COPY": int(problem.is_copy),
            "IN_FLIGHT": _power_of_two_for(problem.indices.dims[1], MAX_TERMS_IN_FLIGHT),
        }
        return builder.kernel("gather", blocks, constants, substitutions)


class GenericTopK(_WritesRows[TopK]):
    def kernel(self, problem: TopK) -> Kernel:
        builder, picks = KernelBuilder(self.device, problem), problem.indices
        *outer, length = problem.src.desc.dims
        unravel, position = builder.unravel("row", dict(enumerate(outer)), len(outer))
        element, result = ([*position, Expr(name)] for name in ("column", "rank"))
        threads, rows = WARP if length <= SHORT_ROW else THREADS, math.prod(outer)
        substitutions = {
            "rows": builder.size("rows", rows),
            "length": builder.size("length", length),
            "k": builder.size("k", picks.dims[-1]),
            "locate_row": unravel,
            "src": dequantized(builder, problem.src, element, builder.real),
            "store_index": builder.store_code(picks, result, "best_column"),
            "index": _load_index(builder, picks, result),
            "epilogue": builder.stages(problem.epilogue, builder.loader(result)),
            "store": builder.store_code(problem.dst.data, result, builder.code()),
        }
        each = ceil_div(length, threads)
        constants = {
            "THREADS_PER_GROUP": threads,
            "CACHED": _power_of_two_for(each, MAX_CACHED) if each <= MAX_CACHED else 0,
            "KEY_BITS": 32 if builder.real == "float" else 64,
            "IS_INTEGER": int(builder.real == "i64"),
            "SOFTMAX_OF_ALL": int(problem.softmax == "all"),
            "SOFTMAX_OF_TOP": int(problem.softmax == "top"),
        }
        blocks = ceil_div(rows * threads, THREADS)
        return builder.kernel("top_k", blocks, constants, substitutions, ["reduce.h"])


class GenericRoute(Implementation[KernelDevice, Route]):
    name = "generic"
    is_generic = True

    def schedule(self, problem: Route, scratch: Scratchpad) -> Sequence[Step]:
        builder, (experts,) = KernelBuilder(self.device, problem), problem.ends.dims
        tokens, k = problem.src.desc.dims
        i, row = Expr("i"), Expr("row")
        choice = [i // builder.size("k", k), i % builder.size("k", k)]
        # In a row-major tensor a choice's number is its offset, which saves a division.
        src, is_flat = problem.src.data, problem.src.desc.strides == (k, 1)
        flat = f"load_{src.dtype.bits}({builder.pointer(src)}, i)"
        batch = 2 if tokens * k <= 2 * THREADS else MAX_BATCH
        substitutions = {
            "batches": builder.size("batches", ceil_div(tokens * k, batch * THREADS)),
            "experts": builder.size("experts", experts),
            "first": builder.size("first", problem.first),
            "choices": builder.size("choices", tokens * k),
            "chosen": printer.decode(
                flat if is_flat else builder.load_code(src, choice), src.dtype, "i64"
            ),
            "token": choice[0],
            "store_end": builder.store_code(problem.ends, [Expr("expert")], "end"),
            "store_token": builder.store_code(problem.src_rows, [row], "token"),
            "store_row": builder.store_code(problem.dst.data, choice, "is_here ? row : NONE"),
        }
        return [builder.kernel("route", experts + 1, {"BATCH": batch}, substitutions)]


def _power_of_two_for(count: int, most: int) -> int:
    """The least power of two that covers `count`, up to `most`."""
    return next((n for n in (1 << p for p in range(most.bit_length())) if count <= n), most)


def _load_index(builder: KernelBuilder, indices: Operand, at: Sequence[Expr]) -> Expr:
    return printer.decode(builder.load_code(indices, at), indices.dtype, "i64")


INDEXING = {Gather.kind: (GenericGather,), TopK.kind: (GenericTopK,), Route.kind: (GenericRoute,)}
"""These implementations, as an engine lists them."""
