"""The correction of integer sums for the zero points that the blank row cannot take out.

Those are the weights' zero points, and the *excess* by which one of src's lies outside its type's
range. Either may carry a sum beyond 32 bits, so the totals are f64, in which they are exact.
"""

from __future__ import annotations

from dataclasses import dataclass

from onedpy.backends.cpu.kernels.convolution.sweep import Sweep
from onedpy.backends.cpu.kernels.convolution.unfold import WindowPacking
from onedpy.backends.cpu.kernels.panels import PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.rows import TOTALS_PITCH
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor
from onedpy.jit.code import F64, I32, I64, POINTER, Code, Value, vector


@dataclass(frozen=True)
class Centring:
    unfolding: WindowPacking
    weights: Tensor  # The vectors of the weights and of their zero points run along OC.
    weights_zero_points: Tensor | None


def emit_centre(centring: Centring) -> Code:
    """Turn the sums of some of a panel's columns into totals of centred products."""
    unfolding = centring.unfolding
    code = Code(unfolding.decoder.microkernel.isa, (*[I64] * 5, *[POINTER] * 5))
    phase, group, rows, first_column, columns, *buffers = code.arguments
    table, sums, row_sums, has_excess, totals = buffers
    sweep, origin = Sweep(unfolding.sliding, phase), [0] * (1 + unfolding.sliding.rank)

    def less_blank(first: Value, row: Value, pitch: int, kind: object) -> Value:
        value = first.at(row * pitch).load(kind)
        if unfolding.has_blank_row:
            value -= first.at(rows * pitch).load(kind)
        return value.to(F64)

    def subtract_excess(zero_points: Tensor, column: Value, weights_zero: Value) -> None:
        """Take each tap's products with the excess from the rows in which it reads the image."""
        channels = code.field("channels")
        for tap in sweep.taps():
            product = [code.constant(0, F64, LANES)]
            for channel in code.loop(0, channels, carry=product):
                zero = zero_points.load_one(code, [*origin, group * channels + channel], I64)
                index = [first_column + column, channel, *tap.coordinates]
                weights = centring.weights.load(code, index, columns - column, F64)
                excess = zero - unfolding.representable(zero)
                product[0] += (weights - weights_zero) * excess.to(F64)
            for row in code.loop(0, rows):
                _, *places = unfolding.sliding.pixel(table, row)
                with code.when(sweep.read(sweep.origin(places), tap)[1]):
                    total = totals.at(row * TOTALS_PITCH + column * 8)
                    total.store(total.load(product[0].type) - product[0])

    for column in code.loop(0, columns, LANES):
        zero = code.constant(0, F64, LANES)
        if zero_points := centring.weights_zero_points:
            zero = zero_points.load(code, [first_column + column, *origin], columns - column, F64)
        for row in code.loop(0, rows):
            total = less_blank(sums.at(column * WORD), row, PANEL_BYTES, vector(I32, LANES))
            if unfolding.has_row_sums:
                total -= (zero + unfolding.decoder.shift) * less_blank(row_sums, row, WORD, I32)
            totals.at(row * TOTALS_PITCH + column * 8).store(total)
        if unfolding.zero_points:
            with code.when(has_excess.load(I32) != 0):
                subtract_excess(unfolding.zero_points, column, zero)
    return code
