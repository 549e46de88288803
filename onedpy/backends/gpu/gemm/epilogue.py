"""Plans the fused epilogue, from the accumulators in shared memory to dst.

A warpgroup writes a subtile of its accumulators to its epilogue buffer, and reads it back with
neighbouring columns in each thread. From there on nothing depends on the MMA's register layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from onedpy.backends.gpu.gemm.access import AccessPatterns
from onedpy.backends.gpu.gemm.architecture import Architecture
from onedpy.backends.gpu.gemm.mainloop import HALVES, Mainloop, MainloopKind
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.concurrency import cached_property
from onedpy.memory.layout import RUNTIME, ceil_div
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import EltwiseStage, SumStage
from onedpy.primitives.formulas import Scalar
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Arithmetic, Matmul

THREAD_ELEMENTS = 8
"""The elements that a thread finishes in a pass. With vectors, they are in one row."""
UNALIGNED_COLUMNS = 2
"""Without vectors, a thread's elements are in several rows of this many columns."""
PASS_ROWS = 16
"""The rows of a subtile that a warpgroup finishes in a pass."""
MAX_VECTOR_BITS = 128
OPERAND_REGISTERS = 24
"""The registers that a subtile's operands may take. The next subtile's take as many again."""
LONG_CHAIN = 8
"""An epilogue with more stages gets subtiles of one pass, to bound its code and compile time."""


class Epilogue:
    """The stages that a kernel applies to its accumulators, and the operands that they read."""

    def __init__(self, problem: Matmul, mainloop: Mainloop, patterns: AccessPatterns) -> None:
        self.problem = problem
        self.mainloop = mainloop
        self.patterns = patterns
        self.blocked_axis = blocked_axis(mainloop.arch, problem)
        # With dynamic scales, the kernel quantises in a step of its own after the stages.
        self.stages = problem.stages if problem.dynamic else problem.epilogue
        zeros = [t.zero_points for t in problem.inputs if mainloop.kind is MainloopKind.DIRECT]
        corrections = problem.correction.operands if problem.correction else ()
        self.operands = [*filter(None, zeros), *corrections, *epilogue.operands(self.stages)]

    def scalars(self) -> Iterator[Scalar]:
        """The post-ops' numbers that reach the kernel as arguments."""
        for stage in self.stages:
            numbers: tuple[float, ...] = ()
            if isinstance(stage, EltwiseStage):
                numbers = stage.alpha, stage.beta
            elif isinstance(stage, SumStage) and stage.scale:
                numbers = stage.zero_point, stage.scale
            yield from (number for number in numbers if isinstance(number, Scalar))

    @cached_property
    def vector_width(self) -> int:
        """The neighbouring columns that a thread stores in one access."""
        if self.blocked_axis:
            return self._vector(THREAD_ELEMENTS) if self.blocked_axis == -1 else 1
        return self._vector(self.patterns.alignment(self.problem.dst.data))

    @cached_property
    def vector_height(self) -> int:
        """The neighbouring rows that a thread stores in one access."""
        return self._vector(THREAD_ELEMENTS) if self.blocked_axis == -2 else 1

    def _vector(self, alignment: int) -> int:
        bits = self.problem.dst.dtype.bits
        return next((n for n in (8, 4) if n * bits <= MAX_VECTOR_BITS and alignment % n == 0), 1)

    @property
    def only_rounds(self) -> bool:
        """Whether it only rounds the accumulators to a 16-bit dst, whose rows are whole vectors."""
        is_half = self.problem.dst.dtype in HALVES and self.vector_width == THREAD_ELEMENTS
        return is_half and not (self.stages or self.problem.dynamic)

    def is_vectorized(self, operand: Operand) -> bool:
        """Whether an operand is loaded in vectors of as many elements as dst is stored in."""
        is_aligned = self.patterns.alignment(operand) % self.vector_width == 0
        return self.vector_width > 1 and 8 <= operand.dtype.bits <= 32 and is_aligned

    def subtile_rows(self, tiling: Tiling) -> int:
        """The rows to take at a time: as many as leave registers for their operands."""
        per_pass = sum(self._registers(o) for o in self.operands if self.patterns.varies(o, -2))
        passes = 1 if len(self.stages) > LONG_CHAIN else OPERAND_REGISTERS // max(per_pass, 1)
        passes = 4 if passes >= 4 else 2 if passes >= 2 else 1
        return min(tiling.max_subtile_rows, passes * PASS_ROWS)

    def registers(self, subtile_rows: int) -> int:
        """The registers of a thread that hold one subtile's operands, and row and column sums."""
        passes, varies = ceil_div(subtile_rows, PASS_ROWS), self.patterns.varies
        operands = sum(self._registers(o) * (passes if varies(o, -2) else 1) for o in self.operands)
        return operands + THREAD_ELEMENTS * (self.mainloop.column_sums + self.mainloop.row_sums)

    def _registers(self, operand: Operand) -> int:
        """The registers of a thread that hold an operand for one pass."""
        columns = THREAD_ELEMENTS if self.vector_width > 1 else UNALIGNED_COLUMNS
        columns = 1 if self.vector_height > 1 else columns
        extents = {-2: THREAD_ELEMENTS // columns, -1: columns}
        count = math.prod(n for axis, n in extents.items() if self.patterns.varies(operand, axis))
        bits = operand.dtype.bits
        return count * (bits if self.is_vectorized(operand) else max(bits, 32)) // 32


def blocked_axis(arch: Architecture, problem: Matmul) -> int | None:
    """The axis, -2 or -1, along which a blocked dst has vectors, if the kernel can store it."""
    dst = problem.dst.desc
    if not arch.stores_blocked or problem.dynamic or problem.offsets or dst.dtype.bits < 8:
        return None
    if any(axis.blocks for axis in dst.axes[:-2]):
        return None
    # A view that ends within a block has no padding: the rest of the block is its parent's.
    if any(n % axis.block for n, axis in zip(dst.padded_dims, dst.axes, strict=True)):
        return None
    strides = [s for axis in dst.axes for s in (axis.stride, *(b.stride for b in axis.blocks))]
    for d in (-1, -2):
        size, stride = next(iter(dst.axes[d].blocks), (1, 0))
        if stride == 1 and not any(n % THREAD_ELEMENTS for n in (size, *strides) if n != 1):
            return d if strides.count(1) == 1 else None
    return None


def fuses_dynamic_scales(arch: Architecture, problem: Matmul) -> bool:
    """Whether the kernel can compute dst's scales: each group must lie in one row of a tile."""
    dst, scales = problem.dst.desc, problem.dst.scales
    if not scales or problem.dst.zero_points or problem.arithmetic is not Arithmetic.SINGLE:
        return False
    group, strides = scales.group(-1), dst.strides or (RUNTIME,)
    is_vectorized = strides[-1] == 1 and all(
        n > 0 and n % THREAD_ELEMENTS == 0 for n in (problem.n, *strides[:-1])
    )
    is_plain = all(o.desc.strides and not o.desc.is_padded for o in problem.outputs)
    return (
        dst.dtype.bits == 8  # A wider float would have to be saturated after the division.
        and 8 <= scales.dtype.bits <= 32
        and is_vectorized
        and is_plain
        and group % THREAD_ELEMENTS == 0
        and 2 * arch.warpgroup_tile_n % group == 0
        and scales.group(-2) == 1
        and scales.dims == (*dst.dims[:-1], ceil_div(problem.n, group))
    )
