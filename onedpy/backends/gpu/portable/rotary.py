"""The generated rotary embedding, which takes every problem."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onedpy.backends.gpu.portable.box import Box, run_bits
from onedpy.backends.gpu.portable.builder import THREADS, KernelBuilder
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.printer import Expr
from onedpy.execution.implementation import Step
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.heads import Rotary
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise


class GenericRotary(Generated[Rotary]):
    def kernels(self, problem: Rotary, scratch: Scratchpad) -> Sequence[Step]:
        builder, src, dst = KernelBuilder(self.device, problem), problem.src, problem.dst
        *outer, columns = src.desc.dims
        bits = run_bits(len(outer), src.dtype, columns, problem.pairs)
        locate_row, row = builder.locate_row(src.desc)
        box = Box(builder, Elementwise(src=src, dst=dst), bits, [*row, Expr("column")])
        positions = problem.positions

        def load_table(table: Operand) -> str:
            origin = [*row[:-1], Expr("table_row")] if positions else row
            loads = Elementwise(src=Quantized(table), dst=dst)
            return Box(builder, loads, bits, [*origin, Expr("pair")]).load()

        boxes = (columns - problem.pairs) >> len(bits)
        threads = math.prod(outer) * boxes
        substitutions = {
            "threads": builder.size("threads", threads),
            "boxes": builder.size("boxes", boxes),
            "pairs": builder.size("pairs", problem.pairs),
            "locate_row": locate_row,
            "position": builder.load_index(positions, box.origin) if positions else 0,
            "positions": builder.size("positions", problem.cos.dims[-2]) if positions else 1,
            "load_box": box.load(),
            "load_cos": load_table(problem.cos),
            "load_sin": load_table(problem.sin),
            "store_box": box.store(dst, problem.stages),
        }
        constants = {
            "BOX": box.size,
            "IS_INTERLEAVED": int(problem.interleaved),
            "HAS_REST": int(2 * problem.pairs < columns),
        }
        return [builder.kernel("rotary", ceil_div(threads, THREADS), constants, substitutions)]
