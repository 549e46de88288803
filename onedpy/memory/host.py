"""Logical values to and from physical bytes, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import Array


class _Region:
    """Exposes raw bytes through NumPy's array interface. An array of them keeps `owner` alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def array_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    *,
    itemsize: int = 1,
    writeable: bool = True,
    owner: object = None,
) -> Array:
    """An array of unsigned integers over `address`, with strides in bytes. It reads nothing."""
    if 0 in shape:
        return np.empty(shape, f"u{itemsize}")
    interface = {
        "version": 3,
        "data": (address, not writeable),
        "typestr": f"<u{itemsize}",
        "shape": tuple(shape),
        "strides": strides and tuple(strides),
    }
    return np.asarray(_Region(interface, owner))


def load(desc: MemoryDesc, raw: Array) -> Array:
    """The logical values that the bytes `raw` hold: a view of them where the layout allows."""
    if desc.is_empty:
        return np.empty(desc.dims, desc.dtype.numpy)
    elements = _elements(desc, raw)
    values = _strided(desc, elements) if desc.strides else elements[_offsets(desc, desc.dims)]
    return values.view(desc.dtype.numpy)


def load_rows(desc: MemoryDesc, raw: Array, rows: Array) -> Array:
    """Some rows of a matrix, whose dims before the last two are 1. No other row is read."""
    if not len(rows) or desc.is_empty:
        return np.empty((len(rows), desc.dims[-1]), desc.dtype.numpy)
    if desc.strides and desc.dtype.bits > 4:
        return np.asarray(load(desc, raw).reshape(desc.dims[-2:])[rows])
    down, across = desc.axes[-2:]
    starts = down.offset(rows.astype(np.int64)) + desc.offset
    offsets = np.add.outer(starts, across.offset(np.arange(desc.dims[-1])))
    if desc.dtype.bits > 4:
        return np.asarray(_elements(desc, raw)[offsets]).view(desc.dtype.numpy)
    nibbles = raw[offsets // 2] >> (offsets % 2 * 4).astype(np.uint8) & 0xF
    return np.asarray(nibbles).view(desc.dtype.numpy)


def store(desc: MemoryDesc, raw: Array, values: Array) -> None:
    """Write values of the descriptor's type into `raw`. Padding is zeroed, and gaps are kept."""
    if desc.is_empty:
        return
    elements = _elements(desc, raw)
    codes = values.view(elements.dtype)
    if desc.strides and not desc.is_padded:
        _strided(desc, elements)[...] = codes
    else:
        padding = [(0, p - d) for p, d in zip(desc.padded_dims, desc.dims, strict=True)]
        elements[_offsets(desc, desc.padded_dims)] = np.pad(codes, padding)
    if desc.dtype.bits == 4:
        packed = elements[0::2] & 0xF | elements[1::2] << 4
        np.copyto(raw, packed, where=packed != raw)


def _elements(desc: MemoryDesc, raw: Array) -> Array:
    """One unsigned integer for each element. The even one of two nibbles is the low one."""
    if desc.dtype.bits == 4:
        return np.stack([raw & 0xF, raw >> 4], axis=-1).ravel()
    return raw.view(f"u{desc.dtype.bits // 8}")


def _strided(desc: MemoryDesc, elements: Array) -> Array:
    strides = [axis.stride * elements.itemsize for axis in desc.axes]
    return np.lib.stride_tricks.as_strided(elements[desc.offset :], desc.dims, strides)


def _offsets(desc: MemoryDesc, extents: Sequence[int]) -> Array:
    along = (axis.offset(np.arange(n)) for axis, n in zip(desc.axes, extents, strict=True))
    return reduce(np.add.outer, along, np.asarray(desc.offset))
