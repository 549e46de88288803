"""The generated matmul, which takes every problem."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onedpy.backends.gpu.portable.builder import (
    THREADS,
    KernelBuilder,
    declare,
    kernel_source,
    variables,
)
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import Expr
from onedpy.execution.implementation import Rank, Step
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Quantized
from onedpy.primitives.problem import Arithmetic, Matmul
from onedpy.symbolic import smallest

TILE = 64
EXACT_IN_FLOAT = 2**24


class Tiling(NamedTuple):
    """A template with the placeholders of kernels/matmul.c, and the tile that a block computes."""

    name: str
    template: str
    rows: int
    columns: int
    threads: int
    constants: Mapping[str, object]
    substitutions: Mapping[str, object]
    """What fills the placeholders that only this template has."""


class GenericMatmul(Generated[Matmul]):
    def rank(self, problem: Matmul) -> Rank:
        return Rank.LAST

    def writes_dst(self, problem: Matmul) -> bool:
        return bool(problem.dst.desc.strides) and super().writes_dst(problem)

    def kernels(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        tiling = Tiling("matmul", kernel_source("matmul.c"), TILE, TILE, THREADS, {}, {})
        return [tiled(KernelBuilder(self.device, problem), problem, tiling)]


def sum_type(problem: Matmul) -> str:
    if problem.is_integer:
        return "int" if problem.fits_s32 and all(t.is_bare for t in problem.inputs) else "i64"
    return "double" if problem.arithmetic is Arithmetic.DOUBLE else "float"


def dequantized(
    builder: KernelBuilder, tensor: Quantized, index: Sequence[Expr], ctype: str
) -> Expr:
    load = builder.loader(index, ctype)
    value: Expr = epilogue.apply(
        epilogue.dequantization(tensor), builder.math, load(tensor.data), load
    )
    return value


def tiled(builder: KernelBuilder, problem: Matmul, tiling: Tiling, ctype: str = "") -> Kernel:
    """The kernel of a tiling, whose inputs are dequantised to `ctype`, or else the sums' type."""
    ctype, offsets = ctype or sum_type(problem), problem.offsets
    batch, (m, n, k) = variables("b", len(problem.batch)), map(Expr, "mnk")
    row_tiles, column_tiles = ceil_div(problem.m, tiling.rows), ceil_div(problem.n, tiling.columns)
    batches = math.prod(problem.batch)
    extents = dict(reversed(list(enumerate(problem.batch))))
    unravel, position = builder.unravel("batch", extents, len(batch))
    substitutions = {
        "m": builder.size("m", problem.m),
        "n": builder.size("n", problem.n),
        "k": builder.size("k", problem.k),
        "row_tiles": builder.size("row_tiles", row_tiles),
        "column_tiles": builder.size("column_tiles", column_tiles),
        "locate_batch": f"{unravel}\n{declare(batch, position)}",
        "experts": offsets and builder.size("experts", batches),
        "offsets": offsets and builder.pointer(offsets),
        "src": dequantized(builder, problem.src, [*batch, m, k], ctype),
        "weights": dequantized(builder, problem.weights, [*batch, k, n], ctype),
        "epilogue": builder.stages(problem.epilogue, builder.loader([*batch, m, n])),
        "dst_offset": builder.broadcast_offset(problem.dst.data, [*batch, m, n]),
        "code": builder.code(),
        **tiling.substitutions,
    }
    constants = {
        "TILE_M": tiling.rows,
        "TILE_N": tiling.columns,
        "sum_t": ctype,
        "MULTIPLY_ADD(a, b, c)": "((a) * (b) + (c))" if problem.is_integer else "fma(a, b, c)",
        "HAS_EXPERTS": int(bool(offsets)),
        "SRC_ALONG_K": int(_has_smaller_stride(problem.src.desc, -1, -2)),
        "WEIGHTS_ALONG_K": int(_has_smaller_stride(problem.weights.desc, -2, -1)),
        **builder.store(problem.dst.data),
        **tiling.constants,
    }
    # Each expert can leave one tile partly empty.
    tiles = smallest(row_tiles + batches, problem.m) if offsets else row_tiles * batches
    template = tiling.template.replace("$locate_tile", kernel_source("locate_tile.c"))
    return builder.kernel(
        tiling.name, tiles * column_tiles, constants, substitutions, (), tiling.threads, template
    )


def _has_smaller_stride(desc: MemoryDesc, axis: int, other: int) -> bool:
    return bool(desc.axes[axis].offset(1) <= desc.axes[other].offset(1))
