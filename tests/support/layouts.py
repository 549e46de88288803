"""Where each element of a tensor lives, straight from oneDNN's and cuBLASLt's formulas."""

import math
import re
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np

import onedpy as od

# Each order's row padding, and the offset of (r, c) within one panel of 32 columns.
ORDERS = {
    "col32": (1, lambda r, c: 32 * r + c),
    "col4_4r2_8c": (
        8,
        lambda r, c: r // 8 * 256 + r % 2 * 128 + c // 4 * 16 + r % 8 // 2 * 4 + c % 4,
    ),
    "col32_2r_4r4": (
        32,
        lambda r, c: r // 32 * 1024 + ((r % 8 // 2 * 4 + r % 32 // 8) * 2 + r % 2) * 32 + c,
    ),
}


def round_up(value, multiple):
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Gaps:
    """Strides in the order of a plain `tag`: `step` within a row, and `pad` more between rows."""

    tag: str
    pad: int = 0
    step: int = 1

    def strides(self, dims):
        strides, stride = [0] * len(dims), self.step
        for letter in reversed(self.tag):
            axis = ascii_lowercase.index(letter)
            strides[axis] = stride
            stride = stride * max(dims[axis], 1) + self.pad
        return tuple(strides)


@dataclass(frozen=True)
class Tensor:
    """`layout` is None (row-major), a tag, a cuBLASLt order, "any", `Gaps` or strides."""

    dims: tuple
    dtype: str
    layout: object = None

    @property
    def strides(self):
        """The explicit strides, if the layout is given that way."""
        if isinstance(self.layout, Gaps):
            return self.layout.strides(self.dims)
        return self.layout if isinstance(self.layout, tuple) else None

    def desc(self, runtime_axes=(), runtime_strides=False):
        dims = tuple(od.RUNTIME if i in runtime_axes else d for i, d in enumerate(self.dims))
        if (strides := self.strides) is None:
            return od.MemoryDesc(dims, self.dtype, self.layout)
        if runtime_strides:
            strides = (od.RUNTIME,) * len(dims)
        return od.MemoryDesc(dims, self.dtype, strides=strides)

    def placement(self):
        """Each element's physical offset, and the padded dims."""
        index = list(np.indices(self.dims, sparse=True))
        if (strides := self.strides) is not None:
            return sum(i * stride for i, stride in zip(index, strides, strict=True)), self.dims
        if self.layout in ORDERS:
            return _place_in_order(self.dims, index, self.layout)
        return _place_by_tag(self.dims, index, self.layout or ascii_lowercase[: len(self.dims)])


def _place_in_order(dims, index, order):
    row_multiple, in_panel = ORDERS[order]
    rows, columns = round_up(dims[-2], row_multiple), round_up(dims[-1], 32)
    matrix = np.arange(math.prod(dims[:-2])).reshape(*dims[:-2], 1, 1)
    r, c = index[-2:]
    offsets = matrix * rows * columns + c // 32 * 32 * rows + in_panel(r, c % 32)
    return offsets, (*dims[:-2], rows, columns)


def _place_by_tag(dims, index, tag):
    extents, padded, offsets, stride = list(dims), [1] * len(dims), 0, 1
    for size, letter in reversed(re.findall(r"(\d*)([a-zA-Z])", tag)):
        axis = ascii_lowercase.index(letter.lower())
        size = int(size) if size else extents[axis]
        index[axis], within = np.divmod(index[axis], max(size, 1))
        extents[axis] = -(-extents[axis] // max(size, 1))
        padded[axis] *= size
        offsets = offsets + within * stride
        stride *= size
    return offsets, tuple(padded)
