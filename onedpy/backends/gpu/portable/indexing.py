"""The generated gather, scatter and route, which take every problem."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onedpy.backends.gpu import printer
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import Box, IndexBit, run_bits, vector
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    WARP,
    ZERO,
    KernelBuilder,
    power_of_two_for,
)
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.printer import Expr
from onedpy.execution.implementation import Implementation, Step, require
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.indexing import Gather, Route, Scatter
from onedpy.primitives.problem import Elementwise

MAX_TERMS_IN_FLIGHT = 8
MAX_BATCH = 16
"""The choices that a thread of route loads at once. Their matches are a mask of 16 bits."""


class GenericGather(Generated[Gather]):
    def kernels(self, problem: Gather, scratch: Scratchpad) -> Sequence[Step]:
        builder, src, dst = KernelBuilder(self.device, problem), problem.src, problem.dst
        *outer, count, columns = dst.desc.dims
        narrower = min(src.dtype, dst.dtype, key=lambda dtype: dtype.bits)
        bits = run_bits(dst.desc.rank - 1, narrower, columns)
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
            "index": builder.load_index(problem.indices, [i, j]),
            "load_box": box.load(),
            "factor": builder.loader([i, j])(factors) if factors else 1,
            "store_box": result.store(dst, problem.stages),
        }
        blocks = ceil_div(count * boxes, THREADS)
        constants = {
            "BOX": box.size,
            "IS_COPY": int(problem.is_copy),
            "IN_FLIGHT": power_of_two_for(problem.indices.dims[1], MAX_TERMS_IN_FLIGHT),
        }
        return [builder.kernel("gather", blocks, constants, substitutions)]


class GenericScatter(Implementation[KernelDevice, Scatter]):
    name = "generic"
    is_generic = True

    def __init__(self, device: KernelDevice, declared: Scatter) -> None:
        require(not declared.dynamic, "dst has dynamic scales")
        super().__init__(device, declared)

    def schedule(self, problem: Scatter, scratch: Scratchpad) -> Sequence[Step]:
        builder, src, dst = KernelBuilder(self.device, problem), problem.src, problem.dst
        if src.desc.is_empty:
            return []
        *outer, columns = src.desc.dims
        bits = run_bits(len(outer), src.dtype, columns)
        stores_vectors = dst.dtype.bits >= 8 or any(bit in bits for bit in vector(dst.desc)[:1])
        bits = bits if stores_vectors else []
        locate_row, (*lead, own_row) = builder.locate_row(src.desc)
        own, later, place = (
            [*lead, r, Expr("column")] for r in (own_row, Expr("later"), Expr("row"))
        )
        box = Box(builder, Elementwise(src=src, dst=dst, stages=problem.stages), bits, own)
        threads = math.prod(outer) * (columns >> len(bits))
        substitutions = {
            "threads": builder.size("threads", threads),
            "boxes": builder.size("boxes", columns >> len(bits)),
            "locate_row": locate_row,
            "own_row": own_row,
            "count": builder.size("count", outer[-1]),
            "rows": builder.size("rows", dst.desc.dims[-2]),
            "index": builder.load_index(problem.indices, own),
            "later_index": builder.load_index(problem.indices, later),
            "load_box": box.load(),
            "store_box": Box(builder, box.problem, bits, place).store(dst)
            if stores_vectors
            else "",
            "quantize": builder.stages(epilogue.quantization(dst), builder.loader(place)),
            "dst_offset": builder.offset(dst.data, place),
            "code": builder.code(),
            "nibble": builder.size("nibble", 0),
        }
        constants = {
            "BOX": box.size,
            "IN_ORDER": int(problem.in_order),
            "STORES_VECTORS": int(stores_vectors),
            **builder.store(dst.data),
        }
        kernel = builder.kernel("scatter", ceil_div(threads, THREADS), constants, substitutions)
        return [kernel] if stores_vectors else kernel.for_each_nibble()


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
