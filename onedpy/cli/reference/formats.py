"""Number formats from their bit-level definitions. Values travel as float64, which holds them all.

A code is the unsigned integer that a value's bits spell.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


class Format(ABC):
    lowest: float
    largest: float
    epsilon = 0.0
    """The step from 1 to the next value, or 0 in a format that has no mantissa."""
    smallest = 1.0
    """The least positive value."""
    is_integer = False

    def __init__(self, name: str, numpy: Any, bits: int) -> None:
        self.name, self.numpy, self.bits = name, numpy, bits
        self.code_type = np.dtype(f"u{max(bits // 8, 1)}")

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def convert(self, values: ArrayLike) -> Array:
        """The values that a primitive stores for these results."""

    @abstractmethod
    def encode(self, values: ArrayLike) -> Array:
        """The codes of values that the format holds."""

    @abstractmethod
    def decode(self, codes: Array) -> Array:
        """The values of codes."""

    @abstractmethod
    def random(self, rng: np.random.Generator, dims: Sequence[int]) -> Array:
        """Values that use every bit, and of which no one product outweighs the rest of a sum."""

    def store(self, values: ArrayLike) -> Array:
        """The converted values, as an array of the format's NumPy type."""
        return np.asarray(self.encode(self.convert(values)).view(self.numpy))


class Integer(Format):
    is_integer = True

    def __init__(self, name: str, numpy: Any, bits: int, *, signed: bool) -> None:
        super().__init__(name, numpy, bits)
        self.lowest = -(2 ** (bits - 1)) if signed else 0
        self.largest = self.lowest + 2**bits - 1

    def convert(self, values: ArrayLike) -> Array:
        whole = np.rint(np.nan_to_num(np.asarray(values, np.float64), nan=0.0))
        return np.asarray(np.clip(whole, self.lowest, self.largest) + 0.0)  # −0 + 0 is +0

    def encode(self, values: ArrayLike) -> Array:
        codes = np.asarray(values).astype(np.int64).astype(self.code_type)
        return np.asarray(codes & self.code_type.type(2**self.bits - 1))

    def decode(self, codes: Array) -> Array:
        values = np.asarray(codes, np.float64)
        return np.where(values > self.largest, values - 2**self.bits, values)

    def random(self, rng: np.random.Generator, dims: Sequence[int]) -> Array:
        values = rng.integers(int(self.lowest), int(self.largest), dims, endpoint=True)
        return values.astype(np.float64)


class Float(Format):
    """A float that rounds to nearest even. One of 8 bits or fewer saturates.

    `specials` says which codes are not finite: "ieee" has infinities and NaNs, in "fn" all ones are
    NaN, in "fnuz" the code of −0 is NaN, and "none" has only numbers.
    """

    def __init__(
        self,
        name: str,
        numpy: Any,
        bits: int,
        mantissa: int,
        bias: int,
        largest: float,
        specials: Literal["ieee", "fn", "fnuz", "none"] = "ieee",
    ) -> None:
        super().__init__(name, numpy, bits)
        self.mantissa, self.bias, self.specials = mantissa, bias, specials
        self.lowest, self.largest = -largest, largest
        self.epsilon, self.smallest = 2.0**-mantissa, 2.0 ** (1 - bias - mantissa)

    def convert(self, values: ArrayLike) -> Array:
        values = np.asarray(values, np.float64)
        if self.bits == 64:
            return values
        with np.errstate(all="ignore"):
            if self.bits == 32:
                return np.asarray(values.astype(np.float32), np.float64)
            quantum = np.maximum(np.ldexp(self.epsilon, np.frexp(values)[1] - 1), self.smallest)
            rounded = np.rint(values / quantum) * quantum
            if self.bits > 8:
                overflows = np.abs(rounded) > self.largest
                return np.asarray(np.where(overflows, rounded * np.inf, rounded))
        rounded = np.clip(rounded, -self.largest, self.largest)
        if self.specials == "none":
            rounded = np.nan_to_num(rounded, nan=0.0)
        return np.asarray(rounded + 0.0 if self.specials == "fnuz" else rounded)

    @functools.cached_property
    def table(self) -> Array:
        """The value of each code, for formats of at most 16 bits."""
        half = 2 ** (self.bits - 1)
        exponent, fraction = np.divmod(np.arange(half), 2**self.mantissa)
        significand = fraction * self.epsilon + (exponent > 0)
        values: Array = np.ldexp(significand, np.maximum(exponent, 1) - self.bias)
        beyond = values > self.largest
        values[beyond] = np.nan
        if self.specials == "ieee":
            values[np.argmax(beyond)] = np.inf
        values = np.concatenate([values, -values])
        if self.specials == "fnuz":
            values[half] = np.nan
        return values

    def encode(self, values: ArrayLike) -> Array:
        values = np.asarray(values, np.float64)
        if self.name == "bf16":
            return np.asarray(values.astype(np.float32).view(np.uint32) >> 16, np.uint16)
        if self.bits >= 16:
            return np.asarray(values.astype(self.numpy).view(self.code_type))
        half = 2 ** (self.bits - 1)
        codes = np.searchsorted(self.table[:half], np.abs(values))
        codes = codes + half * (np.signbit(values) & ((codes > 0) | (self.specials != "fnuz")))
        nan = half if self.specials == "fnuz" else half - 1
        return np.asarray(np.where(np.isnan(values), nan, codes), np.uint8)

    def decode(self, codes: Array) -> Array:
        if self.bits <= 16:
            return np.asarray(self.table[codes])
        with np.errstate(invalid="ignore"):
            return np.array(np.asarray(codes).view(self.numpy), np.float64)

    def random(self, rng: np.random.Generator, dims: Sequence[int]) -> Array:
        return self.convert(rng.normal(0, 1 if self.bits > 8 else 3, dims))


class PowerOfTwo(Format):
    """e8m0, which keeps a value's exponent and drops its sign and mantissa."""

    lowest = smallest = 2.0**-127
    largest = 2.0**127

    def convert(self, values: ArrayLike) -> Array:
        power = np.ldexp(1.0, np.frexp(np.maximum(np.abs(values), self.lowest))[1] - 1)
        return np.where(np.isnan(values), np.nan, power)

    def encode(self, values: ArrayLike) -> Array:
        return np.where(np.isnan(values), 255, np.frexp(values)[1] + 126).astype(np.uint8)

    def decode(self, codes: Array) -> Array:
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes.astype(np.int32) - 127))

    def random(self, rng: np.random.Generator, dims: Sequence[int]) -> Array:
        return 2.0 ** rng.integers(-3, 4, dims)


FORMATS: dict[str, Format] = {
    format_.name: format_
    for format_ in (
        Float("f64", np.float64, 64, 52, 1023, (2 - 2.0**-52) * 2.0**1023),
        Float("f32", np.float32, 32, 23, 127, (2 - 2.0**-23) * 2.0**127),
        Float("f16", np.float16, 16, 10, 15, 65504.0),
        Float("bf16", ml_dtypes.bfloat16, 16, 7, 127, (2 - 2.0**-7) * 2.0**127),
        Float("f8_e4m3", ml_dtypes.float8_e4m3fn, 8, 3, 7, 448.0, "fn"),
        Float("f8_e5m2", ml_dtypes.float8_e5m2, 8, 2, 15, 57344.0),
        Float("f8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz, 8, 3, 8, 240.0, "fnuz"),
        Float("f8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz, 8, 2, 16, 57344.0, "fnuz"),
        Float("f4_e2m1", ml_dtypes.float4_e2m1fn, 4, 1, 1, 6.0, "none"),
        PowerOfTwo("e8m0", ml_dtypes.float8_e8m0fnu, 8),
        Integer("s32", np.int32, 32, signed=True),
        Integer("s8", np.int8, 8, signed=True),
        Integer("u8", np.uint8, 8, signed=False),
        Integer("s4", ml_dtypes.int4, 4, signed=True),
        Integer("u4", ml_dtypes.uint4, 4, signed=False),
    )
}
F32, F16, BF16, E8M0 = (FORMATS[name] for name in ("f32", "f16", "bf16", "e8m0"))
