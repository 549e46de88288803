"""Which elements of src an output reads, along one dim.

The formulas take integers of any back end, signed or not. A tap counts if its coordinate is from 0
to below src's extent, so one that would be negative may as well wrap around.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from onedpy.primitives.formulas import Math, Value
from onedpy.primitives.geometry import Slide


class Extents(NamedTuple):
    """The sizes of src and dst along a dim, or of one group of each."""

    src: Value
    dst: Value


class Taps(ABC):
    """A rule for one dim. It holds no size, so one kernel serves every image."""

    has_weights: ClassVar[bool] = False

    @abstractmethod
    def count(self, extents: Extents) -> Value:
        """The taps of each output, with those that lie outside src."""

    @abstractmethod
    def coordinate(self, m: Math, output: Value, tap: Value, extents: Extents) -> Value:
        """Where in src an output's tap lies."""

    def weight(self, m: Math, output: Value, tap: Value, extents: Extents) -> tuple[Value, Value]:
        """The numerator and the denominator of what a tap is multiplied by."""
        return 1, 1

    def reach(self, extents: Extents) -> Value:
        """A bound on the integers that the formulas compute."""
        return extents.src


@dataclass(frozen=True)
class Sliding(Taps):
    """A window that slides over src, or if it is transposed, over dst."""

    slide: Slide
    transposed: bool = False

    def count(self, extents: Extents) -> int:
        return self.slide.taps

    def coordinate(self, m: Math, output: Value, tap: Value, extents: Extents) -> Value:
        _, stride, dilation, before, _ = self.slide
        if not self.transposed:
            return output * stride + tap * dilation - before
        start = output + before - tap * dilation
        return m.where(m.compare(start % stride, "==", 0), start // stride, extents.src)

    def origin(self, output: Value) -> Value:
        """Where in src the `footprint` of a run that starts at this output is measured from."""
        return output // self.slide.stride if self.transposed else output * self.slide.stride

    def footprint(self, outputs: int) -> dict[int, list[tuple[int, int]]]:
        """Each place that a run of outputs reads, in rising order, and its (output, tap) pairs.

        If the window is transposed, the run starts at a multiple of the stride.
        """
        taps, stride, dilation, before, _ = self.slide
        readers: dict[int, list[tuple[int, int]]] = {}
        for output in range(outputs):
            for tap in range(taps):
                shift = tap * dilation - before
                if not self.transposed:
                    readers.setdefault(output * stride + shift, []).append((output, tap))
                elif (output - shift) % stride == 0:
                    readers.setdefault((output - shift) // stride, []).append((output, tap))
        return dict(sorted(readers.items()))


@dataclass(frozen=True)
class Grouped(Taps):
    """Every channel of the output's group."""

    def count(self, extents: Extents) -> Value:
        return extents.src

    def coordinate(self, m: Math, output: Value, tap: Value, extents: Extents) -> Value:
        return output // extents.dst * extents.src + tap


@dataclass(frozen=True)
class Nearest(Taps):
    """The pixel that holds the output's centre, when both images cover the same length."""

    def count(self, extents: Extents) -> int:
        return 1

    def coordinate(self, m: Math, output: Value, tap: Value, extents: Extents) -> Value:
        return (2 * output + 1) * extents.src // (2 * extents.dst)

    def reach(self, extents: Extents) -> Value:
        return 2 * extents.src * extents.dst


@dataclass(frozen=True)
class Linear(Nearest):
    """The pixels whose centres are on either side of the output's.

    Beyond the outermost centres, or just on one, only that pixel counts.
    """

    has_weights: ClassVar[bool] = True

    def count(self, extents: Extents) -> int:
        return 2

    def coordinate(self, m: Math, output: Value, tap: Value, extents: Extents) -> Value:
        centre, pixel = self._centre(m, output, extents)
        is_unused = m.compare(centre % pixel, "<", tap)
        return m.where(is_unused, extents.src, centre // pixel + tap)

    def weight(self, m: Math, output: Value, tap: Value, extents: Extents) -> tuple[Value, Value]:
        centre, pixel = self._centre(m, output, extents)
        return m.where(m.compare(tap, "==", 0), pixel - centre % pixel, centre % pixel), pixel

    @staticmethod
    def _centre(m: Math, output: Value, extents: Extents) -> tuple[Value, Value]:
        """The distance from src's first centre to the output's, and a pixel's width."""
        pixel, middle = 2 * extents.dst, (2 * output + 1) * extents.src
        centre = m.where(m.compare(middle, "<", extents.dst), 0, middle - extents.dst)
        last = (extents.src - 1) * pixel
        return m.where(m.compare(centre, "<", last), centre, last), pixel
