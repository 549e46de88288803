"""The generated matmul for a few rows, which goes ahead of the vendors' libraries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    KernelBuilder,
    kernel_source,
    power_of_two_for,
)
from onedpy.backends.gpu.portable.matmul import EXACT_IN_FLOAT, Tiling, tiled
from onedpy.backends.gpu.portable.patches import Patch, PatchMatmul, fits, reading
from onedpy.execution.implementation import Decline, Step, require
from onedpy.memory.layout import RUNTIME, ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.problem import Matmul

MAX_ROWS = 16
"""With more rows than this, it is cheaper to convert the weights to f32 for a library."""
MAX_NARROW_ROWS = 8
"""A src of up to 16 bits may have fewer rows, since the converted weights would be smaller."""
MAX_NATIVE_ROWS = 2
"""Types that a library may multiply as they are go to it with more rows than this."""
TILE_ROWS = (1, 2, 4)
TEAMS = 4
"""A block's threads are so many teams, each with columns of its own."""
DEPTHS = (32, 16, 8)
"""The lengths along K that a patch may have."""
PATCH_BITS = 512
STAGED_DEPTH = 64
"""Shared memory holds this much of src for each thread of a team, over all a tile's rows."""
COLUMNS_ALONG_K, COLUMNS_ALONG_N = 4, 8


class GemvMatmul(PatchMatmul):
    name = "gemv"
    widest_weights: ClassVar[int] = 8
    """The bits of the widest dense weights that it takes. A library reads wider ones as fast."""

    def __init__(self, device: KernelDevice, problem: Matmul) -> None:
        super().__init__(device, problem)
        widest = 16 if problem.offsets else self.widest_weights
        require(problem.weights.dtype.bits <= widest, f"the weights are wider than {widest} bits")
        require(
            problem.is_integer or not problem.attr.batch_invariant,
            "batch_invariant: other kernels, which add in another order, take more rows",
        )
        # Scratch must not shrink as a dim grows, and only whole vectors would need none.
        require(RUNTIME not in (problem.k, problem.n), "K or N is a runtime dim")

    def small_sizes(self) -> Sequence[int]:
        if self.declared.m != RUNTIME:
            return ()
        matrices = self.declared.batch[0] if self.declared.offsets else 1
        return sorted({1, *(rows * matrices for rows in TILE_ROWS)})

    def kernels(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        src, weights = problem.inputs
        rows, most = rows_of_a_matrix(problem), _most_rows(problem)
        require(rows <= most, f"a matrix has more than {most} rows")
        tile_rows = power_of_two_for(rows, TILE_ROWS[-1])
        patch = _patch(problem, tile_rows)
        if problem.is_integer:
            largest = src.largest_centred * weights.largest_centred
            is_exact = patch.depth * largest <= EXACT_IN_FLOAT and problem.centred_fits_s32
            require(is_exact, "integer sums could be too large for it to keep exact")

        builder, dtype = KernelBuilder(self.device, problem), weights.dtype
        constants: dict[str, object] = {
            "TEAMS": TEAMS,
            "DEPTH": patch.depth,
            "COLUMNS": patch.columns,
            "ALONG_K": int(patch.is_along_k),
            "BITS": dtype.bits,
            "DECODE": f"decode_{dtype}",
            "sum_t": "int" if problem.is_integer else "float",
        }
        if dtype.is_integer:
            constants["BIAS"] = -int(dtype.min)
        substitutions = reading(builder, weights, "kn", "float") | {"one": builder.size("one", 1)}
        template, columns = kernel_source("gemv.c"), TEAMS * patch.columns
        tiling = Tiling(self.name, template, tile_rows, columns, THREADS, constants, substitutions)
        return [tiled(builder, problem, tiling, "float")]


def rows_of_a_matrix(problem: Matmul) -> int:
    """M, or the rows of the average expert."""
    return ceil_div(problem.m, problem.batch[0]) if problem.offsets else problem.m


def _most_rows(problem: Matmul) -> int:
    src, weights = problem.inputs
    if problem.offsets or src.dtype.bits > 16:
        return MAX_ROWS
    is_native = src.dtype.bits == weights.dtype.bits == 8 and weights.is_bare
    return MAX_NATIVE_ROWS if is_native else MAX_NARROW_ROWS


def _patch(problem: Matmul, tile_rows: int) -> Patch:
    """The deepest patch that is whole vectors, and has one scale and zero point for each column."""
    weights = problem.weights
    for columns, is_along_k in (COLUMNS_ALONG_K, True), (COLUMNS_ALONG_N, False):
        most = min(PATCH_BITS // (columns * weights.dtype.bits), STAGED_DEPTH // tile_rows)
        for depth in DEPTHS:
            patch = Patch(depth, columns, is_along_k)
            if depth <= max(most, DEPTHS[-1]) and fits(patch, weights):
                return patch
    raise Decline(f"the weights, or their groups, are not whole vectors of {DEPTHS[-1]}")
