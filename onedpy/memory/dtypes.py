"""Data types, and conversion between them on the host."""

from __future__ import annotations

import importlib
from enum import StrEnum
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from onedpy.concurrency import SETUP, cached_property
from onedpy.errors import InvalidArgument

Array: TypeAlias = npt.NDArray[Any]


class DataType(StrEnum):
    """An element type, which is equal to its name. Wherever one is asked for, `of` is applied.

    f8_e4m3 and f8_e5m2 are the OCP formats, and their fnuz variants those of AMD's MI300. e8m0 is
    the power-of-two scale of the MX formats. s4, u4 and f4_e2m1 are packed two to a byte, with the
    even element in the low nibble. s64 is only for indices.

    >>> import onedpy as od
    >>> dtype = od.DataType.of("int8")
    >>> dtype, dtype.bits, dtype.min, dtype.max
    ('s8', 8, -128.0, 127.0)
    """

    f64 = "f64"
    f32 = "f32"
    f16 = "f16"
    bf16 = "bf16"
    f8_e4m3 = "f8_e4m3"
    f8_e5m2 = "f8_e5m2"
    f8_e4m3fnuz = "f8_e4m3fnuz"
    f8_e5m2fnuz = "f8_e5m2fnuz"
    f4_e2m1 = "f4_e2m1"
    e8m0 = "e8m0"
    s64 = "s64"
    s32 = "s32"
    s8 = "s8"
    u8 = "u8"
    s4 = "s4"
    u4 = "u4"

    def __repr__(self) -> str:
        return repr(self.value)

    @staticmethod
    def of(dtype: object) -> DataType:
        """The type for our name ("s8"), NumPy's ("int8"), or a NumPy, ml_dtypes or PyTorch dtype.

        Raises InvalidArgument for a type that onedpy lacks, such as int16.
        """
        if isinstance(dtype, str):
            found = _BY_NAME.get(dtype)
        elif isinstance(dtype, np.dtype | type):
            found = _BY_NUMPY_NAME.get(np.dtype(dtype).name) if np.dtype(dtype).isnative else None
        else:  # PyTorch's dtypes have NumPy's names.
            found = _BY_NUMPY_NAME.get(str(dtype).removeprefix("torch."))
        if found is None:
            raise InvalidArgument(f"dtype {dtype!r} is not one of {', '.join(DataType)}")
        return found

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The matching NumPy type. It gives a 4-bit value a whole byte."""
        dtype: np.dtype[Any] = np.dtype(getattr(self._library, _NUMPY_NAMES[self]))
        return dtype

    @cached_property
    def is_integer(self) -> bool:
        """Whether the type is s64, s32, s8, u8, s4 or u4."""
        return self[0] in "su"

    @cached_property
    def bits(self) -> int:
        """The width of one element, in bits."""
        return 8 if self is DataType.e8m0 else int(self.partition("_")[0].lstrip("bfsu"))

    @cached_property
    def max(self) -> float:
        """The largest finite value."""
        if self.is_integer:
            return float((1 << (self.bits - (self[0] == "s"))) - 1)
        return float(self._info.max)

    @cached_property
    def min(self) -> float:
        """The lowest finite value."""
        if self.is_integer:
            return self.max + 1 - (1 << self.bits)
        return float(self._info.min)

    @cached_property
    def magnitude(self) -> float:
        """The largest absolute value."""
        return max(-self.min, self.max)

    @cached_property
    def tiny(self) -> float:
        """The smallest positive value."""
        return 1.0 if self.is_integer else float(self._info.smallest_subnormal)

    @cached_property
    def digits(self) -> int:
        """The significant bits that a value can have."""
        return self.bits - (self.min < 0) if self.is_integer else int(self._info.nmant) + 1

    def nbytes(self, count: int) -> int:
        """The bytes that `count` packed elements take."""
        return (count * self.bits + 7) // 8

    @property
    def _info(self) -> Any:
        return self._library.finfo(self.numpy)

    @property
    def _library(self) -> Any:
        # ml_dtypes can take several times as long to import as onedpy, so it is imported lazily.
        if hasattr(np, _NUMPY_NAMES[self]):
            return np
        with SETUP:
            return importlib.import_module("ml_dtypes")


_NUMPY_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "f8_e4m3fnuz": "float8_e4m3fnuz",
    "f8_e5m2fnuz": "float8_e5m2fnuz",
    "f4_e2m1": "float4_e2m1fn",
    "e8m0": "float8_e8m0fnu",
    "s64": "int64",
    "s32": "int32",
    "s8": "int8",
    "u8": "uint8",
    "s4": "int4",
    "u4": "uint4",
}
_BY_NUMPY_NAME = {name: DataType(dtype) for dtype, name in _NUMPY_NAMES.items()}
_BY_NAME = _BY_NUMPY_NAME | DataType.__members__


def convert(values: Array, dtype: DataType) -> Array:
    """Round to the nearest value of `dtype`, ties to even. Values of that type keep their bits.

    Integers, f8 and f4 saturate. NaN becomes 0 where the type has none. e8m0 keeps the exponent.
    """
    if values.dtype == dtype.numpy:
        return values
    with np.errstate(all="ignore"):
        if dtype is DataType.s64:
            return _to_s64(values)
        if dtype.is_integer:
            # f32 cannot hold the largest s32, and would round a wider value twice.
            wide = np.float64 if dtype.bits == 32 or values.itemsize > 4 else np.float32
            whole = np.rint(np.clip(np.nan_to_num(values.astype(wide)), dtype.min, dtype.max))
            return np.asarray(whole.astype(np.int8) if dtype.bits == 4 else whole, dtype.numpy)
        if dtype is DataType.f64:
            return values.astype(np.float64)
        single = values.astype(np.float32, copy=False)
        if values.dtype == np.float64 and dtype.bits < 32:
            single = _round_to_odd(values, single)
        if dtype is DataType.e8m0:
            return np.asarray(single.view(np.uint32) >> 23).astype(np.uint8).view(dtype.numpy)
        if dtype.bits == 4:
            single = np.nan_to_num(single)
        if dtype.bits <= 8:
            single = np.clip(single, dtype.min, dtype.max)
        return np.asarray(single, dtype.numpy)


def _to_s64(values: Array) -> Array:
    """No float type holds every s64, so the largest is chosen after the conversion."""
    whole = values if values.dtype.kind in "iu" else np.rint(np.nan_to_num(values.astype(float)))
    narrow = np.maximum(whole, -(2.0**63)) if whole.dtype.kind == "f" else whole
    return np.where(whole >= 2**63, np.iinfo(np.int64).max, narrow.astype(np.int64))


def _round_to_odd(exact: Array, nearest: Array) -> Array:
    """Truncate to f32, and set the last bit if any were lost: rounding that again is exact."""
    bits = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
    return np.asarray(bits | (nearest != exact)).view(np.float32)
