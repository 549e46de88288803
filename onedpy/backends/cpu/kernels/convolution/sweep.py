"""Which pixels of dst are a block's rows, and which pixels of src their taps read.

In a strided deconvolution, only some taps reach a given pixel of dst. The pixels whose coordinates
leave the same remainders by the strides have the same taps, and make up one *phase*. Each phase is
a matmul of its own, so no product is wasted. Everything else has a single phase.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from onedpy.backends.cpu.kernels.tensor import unravel
from onedpy.jit.code import I64, Code, Value
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import MAX_SPATIAL_RANK
from onedpy.symbolic import smallest

PIXEL_BYTES = 8 * (1 + MAX_SPATIAL_RANK)  # A block's table has so many for each row's coordinates.


@dataclass(frozen=True)
class Sliding:
    """The compile-time part of a window."""

    rank: int  # It counts the spatial dims.
    has_phases: bool

    @staticmethod
    def of(problem: Convolution, fields: dict[str, int]) -> Sliding:
        """Record the window's numbers as fields."""
        has_phases = problem.transposed and any(slide.stride > 1 for slide in problem.window)
        sign = -1 if problem.transposed else 1
        fields.update(batch=problem.dst.desc.dims[0], phases=1)
        for d, (taps, stride, dilation, before, _) in enumerate(problem.window):
            common = math.gcd(stride, dilation) if has_phases else 1
            places = problem.dst.desc.dims[2 + d]
            numbers = {
                "taps": taps,
                "stride": stride,
                "dilation": dilation,
                "start": -sign * before,
                "reach": sign * dilation // common,
                "period": stride // common,
                "phases": smallest(stride, places) if has_phases else 1,
                "src_extent": problem.src.desc.dims[2 + d],
                "dst_extent": places,
            }
            fields.update({f"{name}{d}": number for name, number in numbers.items()})
            fields["phases"] *= numbers["phases"]
        return Sliding(len(problem.window), has_phases)

    def pixel(self, table: Value, row: Value) -> list[Value]:
        """A row's image and its coordinates in dst, from the table that `Sweep.locate` wrote."""
        return [table.at(row * PIXEL_BYTES + 8 * d).load(I64) for d in range(1 + self.rank)]


class Track:
    """A phase along one dim: its places in dst, and its taps."""

    def __init__(self, code: Code, d: int, remainder: Value | None) -> None:
        def field(name: str) -> Value:
            return code.field(f"{name}{d}")

        self.has_phases, self.stride = remainder is not None, field("stride")
        self.extent, self.kernel = field("src_extent"), field("taps")
        self.reach = field("reach")
        """The distance in src from one tap's pixel to the next one's. It may be negative."""
        zero, one = code.index(0), code.index(1)
        self.first_place, self.place_step, self.places = zero, one, field("dst_extent")
        self.first_tap, self.tap_step, self.taps = zero, one, self.kernel
        self.start, self.pixel_step = field("start"), one if self.has_phases else self.stride
        if remainder is None:
            return
        self.first_place, self.place_step, self.tap_step = remainder, self.stride, field("period")
        self.places = (self.places - remainder + self.stride - 1) // self.stride
        padded, first = remainder + self.start, [self.kernel]
        for tap in code.loop(0, code.min(self.kernel, self.tap_step), carry=first):
            arrives = tap * field("dilation") % self.stride == padded % self.stride
            first[0] = code.where(arrives, tap, first[0])
        self.first_tap = first[0]
        self.taps = (self.kernel - self.first_tap + self.tap_step - 1) // self.tap_step
        self.start = padded // self.stride - self.first_tap * field("dilation") // self.stride

    def origin(self, place: Value) -> Value:
        """The pixel of src that the first tap reads for a place in dst."""
        return self.start + (place // self.stride if self.has_phases else place * self.stride)

    def covers(self, pixel: Value) -> Value:
        return (pixel >= 0) & (pixel < self.extent)

    def whole_windows(self, place: Value) -> Value:
        """How many of the phase's places, from this one on, read no padding along this dim."""
        code, first = place.code, self.origin(place)
        last = first + (self.taps - 1) * self.reach
        within = (self.extent - 1 - code.max(first, last)) // self.pixel_step + 1
        left = self.places - place // self.place_step
        return code.where(self.covers(first) & self.covers(last), code.min(within, left), 0)


class Tap(NamedTuple):
    """One of a phase's taps, along the dims that have been walked so far."""

    ordinal: Value  # It is its number within the phase.
    number: Value  # It is its number within the whole kernel.
    coordinates: tuple[Value, ...]  # They place it in the kernel.
    distances: tuple[Value, ...]  # They lead from the first tap's pixel of src to its own.


class Sweep:
    """One phase, within a routine."""

    def __init__(self, sliding: Sliding, phase: Value) -> None:
        self.code = code = phase.code
        remainders: Sequence[Value | None] = [None] * sliding.rank
        if sliding.has_phases:
            remainders = unravel(phase, [code.field(f"phases{d}") for d in range(sliding.rank)])
        self.tracks = [Track(code, d, remainder) for d, remainder in enumerate(remainders)]

    @property
    def rows(self) -> Value:
        """The phase's pixels in all the images."""
        return reduce(operator.mul, (t.places for t in self.tracks), self.code.field("batch"))

    @property
    def tap_count(self) -> Value:
        return reduce(operator.mul, (track.taps for track in self.tracks))

    def locate(self, first_row: Value, rows: Value, table: Value) -> None:
        """Write the coordinates of a block's rows, which count up as an odometer does."""
        code, tracks = self.code, self.tracks
        digits = unravel(first_row, [0, *(track.places for track in tracks)])
        for row in code.loop(0, rows, carry=digits):
            entry, carried = table.at(row * PIXEL_BYTES), code.index(1)
            entry.store(digits[0])
            for d, track in reversed(list(enumerate(tracks, 1))):
                entry.at(8 * d).store(track.first_place + digits[d] * track.place_step)
                wraps = digits[d] + carried == track.places
                digits[d] = code.where(wraps, 0, digits[d] + carried)
                carried = wraps.to(I64, signed=False)
            digits[0] += carried

    def origin(self, places: Sequence[Value]) -> list[Value]:
        return [track.origin(place) for track, place in zip(self.tracks, places, strict=True)]

    def taps(self, dims: int | None = None) -> Iterator[Tap]:
        """Emit the nested loops over the taps along the first `dims` dims, or along all."""
        code, dims = self.code, len(self.tracks) if dims is None else dims
        if not dims:
            yield Tap(code.index(0), code.index(0), (), ())
            return
        track = self.tracks[dims - 1]
        for outer in self.taps(dims - 1):
            for i in code.loop(0, track.taps):
                tap = track.first_tap + i * track.tap_step
                numbers = outer.ordinal * track.taps + i, outer.number * track.kernel + tap
                yield Tap(*numbers, (*outer.coordinates, tap), (*outer.distances, i * track.reach))

    def read(self, origin: Sequence[Value], tap: Tap) -> tuple[list[Value], Value]:
        """The coordinates in src that a tap reads, and whether they are within the image."""
        pixel = [first + distance for first, distance in zip(origin, tap.distances, strict=False)]
        tests = (track.covers(at) for track, at in zip(self.tracks, pixel, strict=False))
        return pixel, reduce(operator.and_, tests, self.code.index(0) == 0)
