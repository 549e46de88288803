"""Unfolding the windows of a block's pixels into the microkernel's rows.

Integer sums are of the stored values. A tap in the padding reads the *blank* pixel, which holds
src's zero points, and one more row, the *blank row*, reads nothing else. Subtracting that row's
sums from the others' takes the zero points out of them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from onedpy.backends.cpu.kernels.convolution.sweep import Sliding, Sweep
from onedpy.backends.cpu.kernels.panels import WORD
from onedpy.backends.cpu.kernels.rows import interleaving
from onedpy.backends.cpu.kernels.tensor import LANES, Tail, Tensor, apply, tail_mask
from onedpy.backends.cpu.kernels.weights import Decoder
from onedpy.jit.code import F32, I8, I32, I64, POINTER, Code, Index, Type, Value, integer, vector
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import round_up
from onedpy.primitives.epilogue import Stage

OVERRUN = 64  # Rows are written in whole vectors, in order, and so up to so many bytes too far.


@dataclass(frozen=True)
class Unfolding:
    sliding: Sliding
    decoder: Decoder
    src: Tensor
    dequantization: tuple[Stage, ...] = ()  # Only float arithmetic has it.
    zero_points: Tensor | None = None  # Only integer arithmetic has them.
    has_row_sums: bool = False
    # The channels, if they are so few that a vector takes several pixels and pads each to words.
    few_channels: int = 0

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
    def lanes(self) -> int:
        """The elements that are moved at once. Bytes that stay bytes fill a whole register."""
        stays_bytes = self.element == I8 and self.src.dtype.bits == 8
        return self.decoder.microkernel.isa.lanes * WORD if stays_bytes else LANES

    def order(self, lanes: int) -> list[int]:
        """The element that each lane of a row takes, so that it meets its decoded weight."""
        microkernel = self.decoder.microkernel
        steps = self.decoder.steps if microkernel.is_integer else 1
        return interleaving(steps, microkernel.k_per_step, lanes)

    def representable(self, zero_point: Value) -> Value:
        """The nearest that src's type has. The blank pixel holds this, and not the excess."""
        return zero_point.code.clamp(zero_point, int(self.src.dtype.min), int(self.src.dtype.max))


def emit_unfold(unfolding: Unfolding) -> Code:
    """Write a block's table of pixels, and its rows, which are `src_pitch` bytes apart."""
    return _Unfolder(unfolding).emit()


class _Unfolder:
    def __init__(self, unfolding: Unfolding) -> None:
        self.unfolding = unfolding
        self.code = code = Code(unfolding.decoder.microkernel.isa, (*[I64] * 4, *[POINTER] * 5))
        phase, group, self.first_row, self.rows, *buffers = code.arguments
        self.table, self.out, self.row_sums, self.blank, self.has_excess = buffers
        self.sweep = Sweep(unfolding.sliding, phase)
        self.channels = code.field("channels")
        self.first_channel = group * self.channels
        self.tap_bytes = code.field("tap_length") * unfolding.element_bytes

    def emit(self) -> Code:
        code, unfolding, pitch = self.code, self.unfolding, self.code.field("src_pitch")
        self.sweep.locate(self.first_row, self.rows, self.table)
        if unfolding.has_blank_row:
            self._write_blank_pixel()
        for row in code.loop(0, self.rows):
            image, *places = unfolding.sliding.pixel(self.table, row)
            self._unfold(image, self.sweep.origin(places), self.out.at(row * pitch))
        if unfolding.has_blank_row:
            self._pad(self.out.at(self.rows * pitch), self.sweep.tap_count)
        if unfolding.has_row_sums:
            for row in code.loop(0, self.rows + int(unfolding.has_blank_row)):
                self.row_sums.at(row * WORD).store(self._sum(self.out.at(row * pitch)))
        return code

    def _unfold(self, image: Value, origin: list[Value], out: Value) -> None:
        """Write a row. Where neighbouring taps read neighbouring memory, they are one copy."""
        code, sweep, track = self.code, self.sweep, self.sweep.tracks[-1]
        # Each step along the last dim covers `run` taps: all of them, or else one.
        is_whole = track.covers(origin[-1]) & track.covers(origin[-1] + track.taps - 1)
        run = code.where(is_whole & (code.field("has_runs") != 0), track.taps, 1)
        for line in sweep.taps(len(origin) - 1):
            outer, is_inside = sweep.read(origin, line)
            for tap in code.loop(0, track.taps, run):
                pixel = origin[-1] + tap * track.reach
                place = out.at((line.ordinal * track.taps + tap) * self.tap_bytes)
                code.branch(
                    is_inside & track.covers(pixel),
                    partial(self._copy, [image, *outer, pixel], run * self.channels, place),
                    partial(self._pad, place, run),
                )

    def _copy(self, pixel: list[Value], length: Value, out: Value) -> None:
        """Convert `length` elements of src, from the first of the group's channels in a pixel."""
        code, unfolding, lanes = self.code, self.unfolding, self.unfolding.lanes
        line, order = unfolding.src.pinned(code, [*pixel, 0]), unfolding.order(lanes)
        taken = given = lanes
        if few := unfolding.few_channels:
            padded = round_up(few, 32 // unfolding.decoder.dtype.bits)
            taken, given = lanes // padded * few, lanes // padded * padded
            places = (divmod(lane, padded) for lane in order)
            order = [tap * few + channel if channel < few else lanes for tap, channel in places]
        zeros, cursor = code.constant(0, unfolding.element, lanes), [out]
        for k in code.loop(0, length, taken, cursor):
            load = partial(self._load, line, [*pixel, self.first_channel + k])
            value = code.branch(length - k >= lanes, load, partial(load, length - k))
            cursor[0].store(value.shuffle(order, zeros))
            cursor[0] = cursor[0].at(given * unfolding.element_bytes)

    def _load(self, line: Tensor, index: list[Value], count: Value | None = None) -> Value:
        """A vector of a row's elements. With a `count`, the lanes from there on are zeros."""
        code, unfolding, lanes = self.code, self.unfolding, self.unfolding.lanes
        mask = None if count is None else code.constants(range(lanes), I8) < count.to(I8)
        if lanes > LANES:
            address = line.address(code, line.offset(code, index))
            value = (
                address.load_where(mask, I8)
                if mask is not None
                else address.load(vector(I8, lanes))
            )
        else:
            some: Index = LANES if count is None else Tail.of(count)
            value = line.load(code, index, some, unfolding.decoder.microkernel.element)
            value = apply(unfolding.dequantization, value, index, some).to(unfolding.element)
        if unfolding.shift:
            value ^= -128
        return value if mask is None else code.where(mask, value, 0)

    def _pad(self, out: Value, taps: Value) -> None:
        code, unfolding = self.code, self.unfolding
        zeros = code.constant(0, I32, unfolding.decoder.microkernel.isa.lanes)
        if not unfolding.has_blank_row:
            for offset in code.loop(0, taps * self.tap_bytes, zeros.lanes * WORD):
                out.at(offset).store(zeros)
            return
        for start in code.loop(0, taps * self.tap_bytes, self.tap_bytes):
            for offset in code.loop(0, self.tap_bytes, zeros.lanes * WORD):
                out.at(start + offset).store(self.blank.at(offset).load(zeros.type))

    def _write_blank_pixel(self) -> None:
        """Write it, and whether it leaves any excess of the zero points to be corrected for."""
        code, unfolding = self.code, self.unfolding
        excess = [code.constant(0, I32, LANES)]
        for channel in code.loop(0, self.channels, LANES, excess):
            count, zero = self.channels - channel, code.constant(0, I32, LANES)
            if unfolding.zero_points:
                index = [*[0] * (1 + unfolding.sliding.rank), self.first_channel + channel]
                zero = unfolding.zero_points.load(code, index, count, I32)
            mask, nearest = tail_mask(code, count), unfolding.representable(zero)
            excess[0] |= code.where(mask, zero ^ nearest, 0)
            value = code.where(mask, nearest + unfolding.shift, 0).to(unfolding.element)
            place = self.blank.at(channel * unfolding.element_bytes)
            place.store(value.shuffle(unfolding.order(LANES)))
        self.has_excess.store(excess[0].reduce(Value.__or__))

    def _sum(self, row: Value) -> Value:
        code, unfolding = self.code, self.unfolding
        is_signed = unfolding.element != I8 or unfolding.decoder.microkernel.signed_src
        length = self.sweep.tap_count * code.field("tap_length")
        total = [code.constant(0, I32, LANES)]
        for k in code.loop(0, length, LANES, total):
            value = row.at(k * unfolding.element_bytes).load(vector(unfolding.element, LANES))
            total[0] += code.where(tail_mask(code, length - k), value.to(I32, signed=is_signed), 0)
        return total[0].reduce(Value.__add__)
