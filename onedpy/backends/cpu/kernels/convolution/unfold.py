"""Unfolding the windows of a block's pixels into the microkernel's rows.

Integer sums are of the stored values. A tap in the padding reads the *blank* pixel, which holds
src's zero points, and one more row, the *blank row*, reads nothing else. Subtracting that row's
sums from the others' takes the zero points out of them.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial

from onedpy.backends.cpu.kernels.convolution.sweep import Sliding, Sweep
from onedpy.backends.cpu.kernels.panels import WORD
from onedpy.backends.cpu.kernels.rows import interleaving
from onedpy.backends.cpu.kernels.tensor import LANES, Tail, Tensor, apply, moved, tail_mask
from onedpy.backends.cpu.kernels.weights import Decoder
from onedpy.jit.code import F32, I8, I32, I64, POINTER, Code, Index, Type, Value, integer, vector
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import round_up
from onedpy.primitives.epilogue import Stage

OVERRUN = 64  # A row is written in whole vectors, and so up to so many bytes past its end.


@dataclass(frozen=True)
class WindowPacking:
    sliding: Sliding
    decoder: Decoder
    src: Tensor
    dequantization: tuple[Stage, ...] = ()  # Only float arithmetic has it.
    zero_points: Tensor | None = None  # Only integer arithmetic has them.
    has_row_sums: bool = False
    # The channels, if they are so few that a vector takes several pixels and pads each to words.
    few_channels: int = 0
    # A group's channels, if they keep their bits, and are copied as one vector of just their size.
    narrow_group: int = 0

    @property
    def element(self) -> Type:
        """The type of a row's elements."""
        microkernel = self.decoder.microkernel
        return integer(32 // microkernel.k_per_step) if microkernel.is_integer else F32

    @property
    def element_bytes(self) -> int:
        return WORD // self.decoder.microkernel.k_per_step

    @property
    def shift(self) -> int:
        """What is added to src's bytes, to give them the signedness that a step needs."""
        if self.element != I8:
            return 0
        if self.decoder.microkernel.signed_src:
            return -128 if self.src.dtype is DataType.u8 else 0
        return 128 if self.src.dtype.min else 0

    @property
    def has_blank_row(self) -> bool:
        return bool(self.zero_points or self.shift)

    @property
    def keeps_bits(self) -> bool:
        """Whether src's elements are already as the microkernel takes them."""
        if self.element == F32:
            return self.src.dtype is DataType.f32 and not self.dequantization
        is_in_order = self.element == I8 and self.decoder.steps == 1
        return is_in_order and self.src.dtype.bits == 8 and not self.shift

    @property
    def lanes(self) -> int:
        """The elements that are moved at once. Bytes that are only copied fill a whole register."""
        stays_bytes = self.element == I8 and self.src.dtype.bits == 8
        if stays_bytes and not (self.few_channels or self.narrow_group):
            return self.decoder.microkernel.isa.lanes * WORD
        return self.narrow_group or LANES

    def order(self, lanes: int) -> list[int]:
        """The element that each lane of a row takes, so that it meets its decoded weight."""
        microkernel = self.decoder.microkernel
        steps = self.decoder.steps if microkernel.is_integer else 1
        return interleaving(steps, microkernel.k_per_step, lanes)

    def spreading(self) -> tuple[int, int, list[int]]:
        """The elements that a vector takes from src and gives to a row, and the shuffle between.

        In the shuffle, the lane after the last stands for zero.
        """
        lanes, few = self.lanes, self.few_channels
        if not few:
            return lanes, lanes, self.order(lanes)
        padded = round_up(few, 32 // self.decoder.dtype.bits)
        places = (divmod(lane, padded) for lane in self.order(lanes))
        order = [tap * few + channel if channel < few else lanes for tap, channel in places]
        return lanes // padded * few, lanes // padded * padded, order

    def representable(self, zero_point: Value) -> Value:
        """The nearest that src's type has. The blank pixel holds this, and not the excess."""
        return zero_point.code.clamp(zero_point, int(self.src.dtype.min), int(self.src.dtype.max))


def emit_unfold(unfolding: WindowPacking) -> Code:
    """Write a block's table of pixels, and its rows, which are `src_pitch` bytes apart."""
    return _Unfolder(unfolding).emit()


class _Unfolder:
    def __init__(self, unfolding: WindowPacking) -> None:
        self.unfolding = unfolding
        self.code = code = Code(unfolding.decoder.microkernel.isa, (*[I64] * 4, *[POINTER] * 5))
        phase, group, self.first_row, self.rows, *buffers = code.arguments
        self.table, self.out, self.row_sums, self.blank, self.has_excess = buffers
        self.sweep = Sweep(unfolding.sliding, phase)
        self.channels, self.pitch = code.field("channels"), code.field("src_pitch")
        self.first_channel = group * self.channels
        self.tap_bytes = code.field("tap_length") * unfolding.element_bytes

    def emit(self) -> Code:
        code, unfolding = self.code, self.unfolding
        self.sweep.locate(self.first_row, self.rows, self.table)
        if unfolding.has_blank_row:
            self._write_blank_pixel()
        with code.when(code.field("reads_in_place") == 0):
            self._write_rows()
        return code

    def _write_rows(self) -> None:
        code, unfolding, row = self.code, self.unfolding, [self.code.index(0)]
        for _ in code.repeat(row, lambda: row[0] < self.rows):
            row[0] += self._write_span(row[0])
        if unfolding.has_blank_row:
            self._pad(self.out.at(self.rows * self.pitch), code.index(1), self.sweep.tap_count)
        if unfolding.has_row_sums:
            for i in code.loop(0, self.rows + int(unfolding.has_blank_row)):
                self.row_sums.at(i * WORD).store(self._sum(self.out.at(i * self.pitch)))

    def _write_span(self, first_row: Value) -> Value:
        """Write the rows of the span that starts here, and count them.

        A *span* is pixels side by side, whose windows are whole along the last dim, or else a
        single pixel. They all read the image at the same taps. In a *run* of taps, each one's
        channels follow the last one's in src, so that they are a single copy.
        """
        code, sweep, track = self.code, self.sweep, self.sweep.tracks[-1]
        image, *places = self.unfolding.sliding.pixel(self.table, first_row)
        origin = sweep.origin(places)
        rows = code.clamp(track.whole_windows(places[-1]), 1, self.rows - first_row)
        for line in sweep.taps(len(origin) - 1):
            outer, is_inside = sweep.read(origin, line)
            first = self.out.at(first_row * self.pitch + line.ordinal * track.taps * self.tap_bytes)
            tap = [code.index(0)]
            for _ in code.repeat(tap, lambda: tap[0] < track.taps):  # noqa: B023
                pixel = origin[-1] + tap[0] * track.reach
                longest = code.min(track.taps - tap[0], track.extent - pixel)
                run = code.where(track.covers(pixel) & (code.field("has_runs") != 0), longest, 1)
                target = first.at(tap[0] * self.tap_bytes), rows, run
                code.branch(
                    is_inside & track.covers(pixel),
                    partial(self._copy, [image, *outer, pixel], *target),
                    partial(self._pad, *target),
                )
                tap[0] += run
        return rows

    def _copy(self, first_pixel: list[Value], out: Value, rows: Value, taps: Value) -> None:
        """Convert a run of taps, for each row of a span.

        Whole vectors go row by row. A vector that needs a mask or spreads a few channels goes down
        all the rows, since preparing it takes longer than moving it.
        """
        code, unfolding, lanes = self.code, self.unfolding, self.unfolding.lanes
        taken, given, order = unfolding.spreading()
        zeros, length = code.constant(0, unfolding.element, lanes), taps * self.channels

        def move(row: Value, k: Value, count: Value | None = None) -> None:
            pixel = moved(first_pixel, -1, row * self.sweep.tracks[-1].pixel_step)
            value = self._load([*pixel, self.first_channel + k], count)
            offset = (k // taken * given if unfolding.few_channels else k) * unfolding.element_bytes
            out.at(row * self.pitch + offset).store(value.shuffle(order, zeros))

        def move_down(k: Value, count: Value | None = None) -> None:
            for row in code.loop(0, rows):
                move(row, k, count)

        if unfolding.narrow_group:
            for k in code.loop(0, length, lanes):
                move_down(k)
        elif unfolding.few_channels:
            for k in code.loop(0, length, taken):
                is_whole = length - k >= lanes
                code.branch(is_whole, partial(move_down, k), partial(move_down, k, length - k))
        else:
            for row in code.loop(0, rows):
                for k in code.loop(0, length & -lanes, lanes):
                    move(row, k)
            with code.when(length % lanes != 0):
                move_down(length & -lanes, length % lanes)

    def _load(self, index: list[Index], count: Value | None) -> Value:
        """A vector of a row's elements. With a `count`, the lanes from there on are zeros."""
        code, unfolding, lanes = self.code, self.unfolding, self.unfolding.lanes
        src, kind = unfolding.src, vector(unfolding.element, lanes)
        mask = None if count is None else code.constants(range(lanes), I8) < count.to(I8)
        if lanes == LANES:
            some: Index = LANES if count is None else Tail.of(count)
            value = src.load(code, index, some, unfolding.decoder.microkernel.element)
            value = apply(unfolding.dequantization, value, index, some).to(unfolding.element)
        else:  # Vectors of other sizes need no conversion.
            start = src.address(code, src.offset(code, index))
            value = start.load(kind) if mask is None else start.load_where(mask, I8)
        if unfolding.shift:
            value ^= -128
        return value if mask is None else code.where(mask, value, 0)

    def _pad(self, out: Value, rows: Value, taps: Value) -> None:
        """Write the blank pixel, or else zeros, for some taps of some rows."""
        code, unfolding, size = self.code, self.unfolding, taps * self.tap_bytes
        zeros = code.constant(0, I32, unfolding.decoder.microkernel.isa.lanes)
        period = self.tap_bytes if unfolding.has_blank_row else size
        for row in code.loop(0, rows):
            for start in code.loop(0, size, period):
                for offset in code.loop(0, period, zeros.lanes * WORD):
                    blank = self.blank.at(offset)
                    value = blank.load(zeros.type) if unfolding.has_blank_row else zeros
                    out.at(row * self.pitch + start + offset).store(value)

    def _write_blank_pixel(self) -> None:
        """Write it, and whether it leaves any excess of the zero points to be corrected for."""
        code, unfolding = self.code, self.unfolding
        excess = [code.constant(0, I32, LANES)]
        for channel in code.loop(0, self.channels, LANES, excess):
            count, zero = self.channels - channel, code.constant(0, I32, LANES)
            if unfolding.zero_points:
                index = moved([0] * len(unfolding.src.dims), -1, self.first_channel + channel)
                zero = unfolding.zero_points.load(code, index, count, I32)
            mask, nearest = tail_mask(code, count), unfolding.representable(zero)
            excess[0] |= code.where(mask, zero ^ nearest, 0)
            value = code.where(mask, nearest + unfolding.shift, 0).to(unfolding.element)
            place = self.blank.at(channel * unfolding.element_bytes)
            place.store(value.shuffle(unfolding.order(LANES)))
        self.has_excess.store(excess[0].reduce(operator.or_))

    def _sum(self, row: Value) -> Value:
        code, unfolding = self.code, self.unfolding
        is_signed = unfolding.element != I8 or unfolding.decoder.microkernel.signed_src
        length = self.sweep.tap_count * code.field("tap_length")
        total = [code.constant(0, I32, LANES)]
        for k in code.loop(0, length, LANES, total):
            value = row.at(k * unfolding.element_bytes).load(vector(unfolding.element, LANES))
            total[0] += code.where(tail_mask(code, length - k), value.to(I32, signed=is_signed), 0)
        return total[0].reduce(Value.__add__)
