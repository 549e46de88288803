"""The generated matmul for experts with many rows, which no library takes.

A vendor's grouped GEMM needs each expert's rows on the host, and the offsets are on the device.
"""

from __future__ import annotations

from collections.abc import Sequence

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.builder import KernelBuilder, kernel_source
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.portable.matmul import Tiling, sum_type, tiled
from onedpy.backends.gpu.portable.patches import Patch, PatchMatmul, fits, reading
from onedpy.execution.implementation import Decline, Standby, Step, require
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operand import Quantized, flipped
from onedpy.primitives.problem import Matmul

THREADS = TILE_N = 128
"""A block is two wavefronts of 64, or four warps, and has a thread for each column."""
SHORT_TILE, TALL_TILE = 32, 64
"""A tile's rows. The tall one dequantises each weight for twice as many."""
TILE_K = {"float": 32, "int": 32, "i64": 16}
"""By the type of the sums. A block then needs at most 32 KB, which every OpenCL device has."""
PACKED_TILE_K = 64
VECTOR_BITS = 128
LENGTHS = (32, 16, 8, 4)
"""The elements that a vector may have."""
WITHIN_S8 = (DataType.s8, DataType.s4, DataType.u4)


class TiledMatmul(PatchMatmul):
    name = "tiled"

    def __init__(self, device: KernelDevice, problem: Matmul) -> None:
        super().__init__(device, problem)
        require(problem.offsets, "it is only for experts")

    def kernels(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        if sum_type(problem) == "i64":  # The sums of a tall tile would not fit the registers.
            return [self._kernel(problem, SHORT_TILE)]
        is_short = problem.m <= SHORT_TILE * problem.batch[0]
        rows, other = (SHORT_TILE, TALL_TILE) if is_short else (TALL_TILE, SHORT_TILE)
        kernel, is_runtime = self._kernel(problem, rows), self.declared.m == RUNTIME
        return [kernel, Standby(self._kernel(problem, other))] if is_runtime else [kernel]

    def _kernel(self, problem: Matmul, tile_rows: int) -> Kernel:
        (src, weights), ctype = problem.inputs, sum_type(problem)
        is_packed = ctype == "int" and all(t.dtype in WITHIN_S8 for t in problem.inputs)
        tile_k = PACKED_TILE_K if is_packed else TILE_K[ctype]
        run = _patch("src", flipped(src), tile_rows * tile_k // THREADS, along_n=False)
        patch = _patch("the weights", weights, TILE_N * tile_k // THREADS, along_n=True)
        constants = {
            "TILE_K": tile_k,
            "PER_CELL": 4 if is_packed else 1,
            "ACCUMULATE": "dot_s8x4" if is_packed else "MULTIPLY_ADD",
            "SRC_DEPTH": run.depth,
            "SRC_BITS": src.dtype.bits,
            "SRC_DECODE": f"decode_{src.dtype}",
            "DEPTH": patch.depth,
            "COLUMNS": patch.columns,
            "BITS": weights.dtype.bits,
            "DECODE": f"decode_{weights.dtype}",
        }
        builder = KernelBuilder(self.device, problem)
        of_src = {f"src_{key}": text for key, text in reading(builder, src, "mk", ctype).items()}
        substitutions = of_src | reading(builder, weights, "kn", ctype)
        template = kernel_source("tiled.c")
        tiling = Tiling(self.name, template, tile_rows, TILE_N, THREADS, constants, substitutions)
        return tiled(builder, problem, tiling)


def _patch(name: str, tensor: Quantized, share: int, *, along_n: bool) -> Patch:
    """The patch with the longest vectors, of a [K, N] tensor of which a thread stages `share`."""
    lengths = [length for length in LENGTHS if length * tensor.dtype.bits <= VECTOR_BITS]
    patches = [Patch(length, 1, is_along_k=True) for length in lengths]
    if along_n:  # Each column has a scale and a zero point in registers, so there are few.
        patches += [Patch(LENGTHS[-1], n, is_along_k=False) for n in lengths[-2:]]
    for patch in patches:
        if patch.depth * patch.columns <= share and fits(patch, tensor):
            return patch
    raise Decline(f"it cannot read {name}, and each group along K, in vectors of {LENGTHS[-1]}")
