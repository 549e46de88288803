"""Batch dims of any rank, mapped to BLAS calls.

Dims that share the weights are folded into the columns of B and D, if the strides allow. The
longest of the rest becomes the call's strided batch, and any others become a loop of calls.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onedpy.backends.blas.gemm import COLUMN_MAJOR, A, B, D, Gemm, batch_strides
from onedpy.execution.implementation import require
from onedpy.primitives.operand import Operand

MAX_CALLS = 64
"""With more calls, copying the inputs into one strided batch costs less than the launches."""
MAX_EXTENT = 2**31 - 1


class Loop(NamedTuple):
    """One or more merged batch dims, and each operand's stride along them, in elements."""

    extent: int
    strides: tuple[int, ...]


def arrange(gemm: Gemm, operands: Sequence[Operand]) -> tuple[Gemm, list[dict[str, int]]]:
    """Map a call over the batch dims of `operands`: A, B, D and then any block scales.

    Returns the call, and for each time that it is made, the byte offset of each operand.
    """
    loops = _loops(operands)
    if not gemm.block_scales:
        for loop in loops:
            if wider := _folded(gemm, loop):
                gemm = wider
                loops.remove(loop)
                break
        if loops:
            longest = max(loops)
            loops.remove(longest)
            a, b, d = (
                replace(matrix, batch_stride=step)
                for matrix, step in zip((gemm.a, gemm.b, gemm.d), longest.strides, strict=True)
            )
            gemm = replace(gemm, a=a, b=b, d=d, batch=longest.extent)
    calls = math.prod(loop.extent for loop in loops)
    require(calls <= MAX_CALLS, f"the batch would take more than {MAX_CALLS} calls")
    require(gemm.batch <= MAX_EXTENT, "the batch has 2**31 matrices or more")

    shifts = []
    for indices in itertools.product(*(range(loop.extent) for loop in loops)):
        shift = {
            operand.name: operand.dtype.nbytes(
                sum(index * loop.strides[i] for index, loop in zip(indices, loops, strict=True))
            )
            for i, operand in enumerate(operands)
        }
        if gemm.epilogue.addend:
            shift[gemm.epilogue.addend] = shift[gemm.d.name]
        shifts.append(shift)
    alignment = math.gcd(gemm.address_alignment, *(n for shift in shifts for n in shift.values()))
    return replace(gemm, address_alignment=alignment), shifts


def _loops(operands: Sequence[Operand]) -> list[Loop]:
    """The fewest loops that visit every matrix."""
    strides = zip(*(batch_strides(operand.desc) for operand in operands), strict=True)
    dims = [
        Loop(extent, tuple(step or 0 for step in steps))
        for extent, steps in zip(operands[D].dims, strides, strict=False)
        if extent > 1
    ]
    loops: list[Loop] = []
    for dim in sorted(dims, key=lambda dim: dim.strides[D]):
        if loops and dim.strides == tuple(loops[-1].extent * s for s in loops[-1].strides):
            loops[-1] = Loop(loops[-1].extent * dim.extent, loops[-1].strides)
        else:
            loops.append(dim)
    return loops


def _folded(gemm: Gemm, loop: Loop) -> Gemm | None:
    """The loop folded into n, if it shares A and its matrices of B and D are adjacent columns."""
    b, d, scales = gemm.b, gemm.d, gemm.epilogue.b_scales
    n = gemm.n * loop.extent
    if loop.strides[A] or b.transposed or d.order != COLUMN_MAJOR or n > MAX_EXTENT:
        return None
    if scales and scales.varies(-2):
        return None
    if gemm.n == 1 and not gemm.mode.dense:  # With one column, any leading dim is valid.
        b, d = (
            replace(b, ld=max(b.rows, loop.strides[B])),
            replace(d, ld=max(d.rows, loop.strides[D])),
        )
    if (loop.strides[B], loop.strides[D]) != (gemm.n * b.ld, gemm.n * d.ld):
        return None
    return replace(gemm, b=replace(b, cols=n), d=replace(d, cols=n))
