"""Number formats from their bit-level definitions. Values travel as float64, which holds them all.

A code is the unsigned integer that a value's bits spell.
"""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Integer:
    bits: int
    signed: bool

    @property
    def lowest(self):
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def largest(self):
        return self.lowest + 2**self.bits - 1

    def convert(self, values):
        return np.clip(np.rint(np.nan_to_num(values, nan=0.0)), self.lowest, self.largest) + 0.0

    def encode(self, values):
        return (np.asarray(values).astype(np.int64) % 2**self.bits).astype(code_type(self))

    def decode(self, codes):
        values = np.asarray(codes, np.float64)
        return np.where(values > self.largest, values - 2**self.bits, values)

    def random(self, rng, dims):
        return rng.integers(self.lowest, self.largest, dims, endpoint=True).astype(np.float64)


@dataclass(frozen=True)
class Float:
    """`specials` says what is not finite: "ieee", "fn" (all ones), "fnuz" (-0's code) or "none"."""

    bits: int
    mantissa: int
    bias: int
    largest: float
    specials: str

    @property
    def lowest(self):
        return -self.largest

    @property
    def epsilon(self):
        return 2.0**-self.mantissa

    @property
    def smallest(self):
        return 2.0 ** (1 - self.bias - self.mantissa)

    def convert(self, values):
        values = np.asarray(values, np.float64)
        if self.bits == 64:
            return values
        with np.errstate(all="ignore"):
            quantum = np.maximum(np.ldexp(self.epsilon, np.frexp(values)[1] - 1), self.smallest)
            rounded = np.rint(values / quantum) * quantum
            if self.bits > 8:
                return np.where(np.abs(rounded) > self.largest, rounded * np.inf, rounded)
        rounded = np.clip(rounded, -self.largest, self.largest)
        if self.specials == "none":
            return np.nan_to_num(rounded, nan=0.0)
        return rounded + 0.0 if self.specials == "fnuz" else rounded

    @functools.cached_property
    def table(self):
        """The value of each code, for formats of at most 16 bits."""
        half = 2 ** (self.bits - 1)
        exponent, fraction = np.divmod(np.arange(half), 2**self.mantissa)
        significand = fraction * self.epsilon + (exponent > 0)
        values = np.ldexp(significand, np.maximum(exponent, 1) - self.bias)
        beyond = values > self.largest
        values[beyond] = np.nan
        if self.specials == "ieee":
            values[np.argmax(beyond)] = np.inf
        values = np.concatenate([values, -values])
        if self.specials == "fnuz":
            values[half] = np.nan
        return values

    def encode(self, values):
        values = np.asarray(values, np.float64)
        if self.bits > 16:
            return values.astype(f"f{self.bits // 8}").view(code_type(self))
        if self.bits == 16 and self.mantissa == 10:
            return values.astype(np.float16).view(np.uint16)
        if self.bits == 16:
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        half = 2 ** (self.bits - 1)
        codes = np.searchsorted(self.table[:half], np.abs(values))
        codes = codes + half * (np.signbit(values) & ((codes > 0) | (self.specials != "fnuz")))
        nan = half if self.specials == "fnuz" else half - 1
        return np.where(np.isnan(values), nan, codes).astype(np.uint8)

    def decode(self, codes):
        if self.bits <= 16:
            return self.table[codes]
        with np.errstate(invalid="ignore"):
            return np.asarray(codes).view(f"f{self.bits // 8}").astype(np.float64)

    def random(self, rng, dims):
        """Every mantissa bit is in use, and no one product outweighs the rest of a sum."""
        return self.convert(rng.normal(0, 1 if self.bits > 8 else 3, dims))


@dataclass(frozen=True)
class PowerOfTwo:
    """e8m0."""

    bits = 8
    lowest = 2.0**-127
    largest = 2.0**127

    def convert(self, values):
        power = np.ldexp(1.0, np.frexp(np.maximum(np.abs(values), self.lowest))[1] - 1)
        return np.where(np.isnan(values), np.nan, power)

    def encode(self, values):
        return np.where(np.isnan(values), 255, np.frexp(values)[1] + 126).astype(np.uint8)

    def decode(self, codes):
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes.astype(np.int32) - 127))

    def random(self, rng, dims):
        return 2.0 ** rng.integers(-3, 4, dims)


FORMATS = {
    "f64": Float(64, 52, 1023, float(np.finfo(np.float64).max), "ieee"),
    "f32": Float(32, 23, 127, (2 - 2.0**-23) * 2.0**127, "ieee"),
    "f16": Float(16, 10, 15, 65504.0, "ieee"),
    "bf16": Float(16, 7, 127, (2 - 2.0**-7) * 2.0**127, "ieee"),
    "f8_e4m3": Float(8, 3, 7, 448.0, "fn"),
    "f8_e5m2": Float(8, 2, 15, 57344.0, "ieee"),
    "f8_e4m3fnuz": Float(8, 3, 8, 240.0, "fnuz"),
    "f8_e5m2fnuz": Float(8, 2, 16, 57344.0, "fnuz"),
    "f4_e2m1": Float(4, 1, 1, 6.0, "none"),
    "e8m0": PowerOfTwo(),
    "s32": Integer(32, signed=True),
    "s8": Integer(8, signed=True),
    "u8": Integer(8, signed=False),
    "s4": Integer(4, signed=True),
    "u4": Integer(4, signed=False),
}


def is_integer(dtype):
    return isinstance(FORMATS[dtype], Integer)


def code_type(format):
    return np.dtype(f"u{max(format.bits // 8, 1)}")


def every_value(dtype):
    format = FORMATS[dtype]
    return format.decode(np.arange(2**format.bits).astype(code_type(format)))


def to_codes(data, dtype):
    """One code for each physical element of `data`, an array of bytes."""
    format = FORMATS[dtype]
    if format.bits == 4:
        return np.stack([data & 15, data >> 4], axis=-1).ravel()
    return data.view(code_type(format))


def to_bytes(codes, dtype):
    if FORMATS[dtype].bits == 4:
        return codes[0::2] | codes[1::2] << 4
    return codes.view(np.uint8)
