"""Keeping bf16's subnormal numbers, which tiles read as zeros.

A row of src that holds one is flagged as it is packed, and a panel of weights as it is multiplied.
Their sums are then computed again on vectors. Other rows keep the tiles' sums, so a row's bits
never depend on its neighbours.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

from onedpy.backends.cpu.kernels.microkernel import add_to_sums
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.tensor import LANES
from onedpy.jit.code import F32, I8, I16, I32, I64, POINTER, Code, Value, vector

if TYPE_CHECKING:
    from onedpy.backends.cpu.kernels.amx.microkernel import TileMicrokernel

EXPONENT = 0x7F80
HALF_BITS = 16


def flag_any(flag: Value, vectors: Sequence[Value]) -> None:
    """Set a byte if any of the vectors holds a subnormal bf16.

    Subtracting 1 gives a zero an exponent, so one test tells the two apart. It also takes the
    exponent from 2⁻¹²⁶, which is flagged to no harm.
    """
    code = flag.code
    are_kept = reduce(operator.and_, ((v.view(I16) - 1) & EXPONENT != 0 for v in vectors))
    with code.when(are_kept.view(I32).reduce(operator.and_) != -1):
        flag.store(code.constant(1, I8))


def clear(flags: Value, count: Value) -> None:
    for i in flags.code.loop(0, count):
        flags.at(i).store(flags.code.constant(0, I8))


def is_any_set(flags: Value, count: Value) -> Value:
    found = [flags.code.constant(0, I8)]
    for i in flags.code.loop(0, count, carry=found):
        found[0] |= flags.at(i).load(I8)
    return found[0] != 0


def emit_recompute(microkernel: TileMicrokernel) -> Code:
    """Multiply the flagged rows of a block, or every row if the panel is flagged, in f32."""
    code = Code(microkernel.isa, (POINTER, POINTER, POINTER, I64, I64, I64, POINTER, POINTER))
    src, weights, sums, rows, steps, is_first, row_flags, panel_flag = code.arguments
    vectors = PANEL // LANES

    def halves(words: Value) -> tuple[Value, Value]:
        return (words << HALF_BITS).view(F32), (words & -1 << HALF_BITS).view(F32)

    for row in code.loop(0, rows):
        with code.when(row_flags.at(row).load(I8) | panel_flag.load(I8) != 0):
            totals = microkernel.zeros(code, vectors)
            for step in code.loop(0, steps, carry=totals):
                a = halves(src.at(microkernel.src_offset(row, step)).load(I32).splat(LANES))
                for v in range(vectors):
                    words = weights.at(step * PANEL_BYTES + v * LANES * WORD)
                    for x, y in zip(a, halves(words.load(vector(I32, LANES))), strict=True):
                        totals[v] = code.multiply_add(x, y, totals[v])
            add_to_sums(code, sums.at(row * PANEL_BYTES), totals, vectors, is_first)
    return code
