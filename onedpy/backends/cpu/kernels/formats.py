"""Conversion between stored bits and lanes of numbers, as `memory.dtypes.convert` defines it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from onedpy.jit.code import F16, F32, F64, I8, I16, I32, Code, Type, Value, integer, vector
from onedpy.jit.isa import AVX2, AVX512, PORTABLE
from onedpy.memory.dtypes import DataType

MANTISSA, BIAS = 23, 127  # These are f32's mantissa bits and exponent bias.
SIGN, MAGNITUDE, INFINITY = -(1 << 31), (1 << 31) - 1, 0xFF << MANTISSA
# Adding this to a float leaves the nearest integer in its low bits.
ROUNDER = 1.5 * (1 << MANTISSA)
SUBNORMAL_CLASS = 0x20  # This is the bit by which `vfpclassps` tests for subnormal numbers.

Unpack: TypeAlias = Callable[[Value, int], Value]


class Minifloat(NamedTuple):
    mantissa: int
    bias: int
    nan: int | None  # The encoding of NaN, if the type has one.
    has_infinity: bool = False
    has_negative_zero: bool = True


_MINIFLOATS = {
    DataType.f16: Minifloat(10, 15, 0x7E00, has_infinity=True),
    DataType.f8_e5m2: Minifloat(2, 15, 0x7E, has_infinity=True),
    DataType.f8_e4m3: Minifloat(3, 7, 0x7F),
    DataType.f8_e5m2fnuz: Minifloat(2, 16, 0x80, has_negative_zero=False),
    DataType.f8_e4m3fnuz: Minifloat(3, 8, 0x80, has_negative_zero=False),
    DataType.f4_e2m1: Minifloat(1, 1, None),
}
_LIKE_F16 = DataType.f16, DataType.f8_e5m2, DataType.f8_e4m3
_F4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NIBBLES: dict[DataType, Sequence[float]] = {
    DataType.u4: range(16),
    DataType.s4: (*range(8), *range(-8, 0)),
    DataType.f4_e2m1: (*_F4_MAGNITUDES, *(-absolute for absolute in _F4_MAGNITUDES)),
}


def storage(dtype: DataType) -> Type:
    """The integer type of a lane that holds an element's bits."""
    return integer(max(dtype.bits, 8))


def decode(raw: Value, dtype: DataType, element: Type = F32) -> Value:
    """The numbers in the low bits of each lane, whatever the bits above them hold."""
    if dtype is DataType.s64:
        return raw.to(element)
    if dtype is DataType.f64:
        return raw.view(F64).to(element)
    if (dtype, raw.element, raw.code.isa, raw.lanes) == (DataType.bf16, I16, AVX512, AVX512.lanes):
        return _widen_bf16(raw)
    code, raw = raw.code, raw.to(I32, signed=False)
    if (dtype.bits, element, code.isa, raw.lanes) == (4, F32, AVX512, AVX512.lanes):
        table = code.constants(_NIBBLES[dtype], F32)  # Lane i holds the value of code i.
        return code.intrinsic("llvm.x86.avx512.permvar.sf.512", table.type, table, raw)
    if (dtype, code.isa, raw.lanes) == (DataType.f4_e2m1, AVX2, AVX2.lanes):
        return _look_up_f4(raw)
    if dtype.is_integer:
        unused = 32 - dtype.bits
        whole = raw << unused >> unused if dtype.min else raw & int(dtype.max)
        return whole.to(element)
    if dtype in (DataType.f32, DataType.bf16):
        return (raw << (32 - dtype.bits)).view(F32)
    if dtype is DataType.e8m0:
        exponent = raw & 0xFF
        # The codes of 2^-127 and NaN both need the top mantissa bit set.
        extreme = (exponent == 0) | (exponent == 0xFF)
        return code.where(extreme, exponent << MANTISSA | 1 << 22, exponent << MANTISSA).view(F32)
    return _decode_minifloat(raw, dtype)


def unpacker(code: Code, dtype: DataType, zero: Value | None) -> Unpack:
    """What gives the element at a position in each word, as f32, less its zero point.

    LLVM merges the work that the positions of one vector of words have in common.
    """
    if dtype.bits == 4 and dtype.is_integer and code.isa != AVX512:
        return _nibbles_as_mantissas(dtype, zero)

    def unpack(words: Value, position: int) -> Value:
        if dtype in _LIKE_F16 and code.isa in (AVX2, AVX512):
            value = _through_f16(words, position, dtype)
        else:
            value = decode(words.shift_in_zeros(position * dtype.bits), dtype)
        return value if zero is None else value - zero

    return unpack


def _nibbles_as_mantissas(dtype: DataType, zero: Value | None) -> Unpack:
    """Shifts and conversions compete with multiplies for execution ports, and a mask does not.

    So a nibble stays in place, below an exponent of all ones. One mask then keeps it, and the
    exponent that gives its lowest bit a weight of 1.
    """
    bias, shifts = -int(dtype.min), range(0, 16, 4)
    bases = [float((1 << (MANTISSA - shift)) + bias) for shift in shifts]
    offsets = [base if zero is None else zero + base for base in bases]

    def unpack(words: Value, position: int) -> Value:
        half, place = divmod(position, len(shifts))
        ones = (words ^ bias * 0x11111111).shift_in_zeros(half * 16) | INFINITY
        mask = (BIAS + MANTISSA - shifts[place]) << MANTISSA | 0xF << shifts[place]
        return (ones & mask).view(F32) - offsets[place]

    return unpack


def _through_f16(words: Value, position: int, dtype: DataType) -> Value:
    """Make f16 of two vectors of elements at once, and let the processor convert each."""
    code, lanes = words.code, words.lanes
    halves = words.view(I16).shuffle([*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])
    half, byte = divmod(position, 16 // dtype.bits)
    if dtype is DataType.f8_e5m2:
        halves = halves & -0x100 if byte else halves << 8
    elif dtype is DataType.f8_e4m3:
        # A signed byte times 128 has its fields where f16 has them, but its sign in two bits. The
        # second is the exponent's top bit, which the carry of adding 128 leaves set only for NaN.
        name = "avx512.pmaddubs.w.512" if code.isa == AVX512 else "avx2.pmadd.ub.sw"
        factors = code.constants([128 * (i % 2 == byte) for i in range(4 * lanes)], I8)
        halves = code.intrinsic(f"llvm.x86.{name}", halves.type, factors, halves.view(I8))
        halves ^= (halves + 128) & 0x4000
    value = halves.shuffle(range(half * lanes, (half + 1) * lanes)).view(F16).to(F32)
    rebias = _MINIFLOATS[DataType.f16].bias - _MINIFLOATS[dtype].bias
    return value * 2.0**rebias if rebias else value


def _widen_bf16(raw: Value) -> Value:
    """Put zeros below each value in one permutation, where widening and shifting are two steps."""
    code, lanes = raw.code, raw.lanes
    padded = raw.shuffle(range(2 * lanes), code.constant(0, I16, lanes))
    order = code.constants([source for lane in range(lanes) for source in (lanes, lane)], I16)
    return code.intrinsic("llvm.x86.avx512.permvar.hi.512", padded.type, padded, order).view(F32)


def _look_up_f4(raw: Value) -> Value:
    """Eight lanes hold only the magnitudes, so the sign comes from XORing in the whole code.

    The table has the code's other three bits flipped in advance, which saves masking them off.
    """
    code, raw, top = raw.code, raw.opaque(), 32 - DataType.f4_e2m1.bits
    flips = code.constants([i << top for i in range(raw.lanes)], I32)
    table = (code.constants(_F4_MAGNITUDES, F32).view(I32) ^ flips).view(F32)
    found = code.intrinsic("llvm.x86.avx2.permps", table.type, table, raw)
    return (found.view(I32) ^ raw << top).view(F32)


def _decode_minifloat(raw: Value, dtype: DataType) -> Value:
    code, spec, sign_bit = raw.code, _MINIFLOATS[dtype], 1 << (dtype.bits - 1)
    sign, magnitude = (raw & sign_bit) << (32 - dtype.bits), raw & (sign_bit - 1)
    if code.isa != PORTABLE and dtype in (DataType.f16, DataType.f8_e5m2):
        return (raw << (16 - dtype.bits)).to(I16).view(F16).to(F32)

    # Read every code as a normal number. A subnormal one then comes out as half of itself plus
    # half of the smallest normal, and undoing that gives the lesser value only for subnormals.
    shift = MANTISSA - spec.mantissa
    normal = ((magnitude << shift) + ((BIAS - spec.bias) << MANTISSA)).view(F32)
    bits = code.min(normal, code.multiply_add(normal, 2.0, -(2.0 ** (1 - spec.bias)))).view(I32)
    if spec.has_infinity:
        bits = code.where(normal > dtype.max, magnitude << shift | INFINITY, bits)
    elif spec.nan is not None:
        is_nan = (magnitude if spec.has_negative_zero else raw & 0xFF) == spec.nan
        bits = code.where(is_nan, -1, bits)
    return (bits | sign).view(F32)


def encode(value: Value, dtype: DataType) -> Value:
    """Round and saturate. A 4-bit result has a byte to itself, with zeros above it."""
    code = value.code
    if dtype is DataType.s64:  # It holds only indices and partial sums, which fit.
        return value
    if dtype.is_integer:
        raw = _saturate(value, dtype)
    elif dtype is DataType.f32:
        return value.view(I32)
    elif dtype is DataType.f16 and code.isa != PORTABLE:
        return value.to(F16).view(I16)
    elif dtype is DataType.bf16:
        return _encode_bf16(value)
    elif dtype is DataType.e8m0:
        raw = value.view(I32) >> MANTISSA
    else:
        raw = _encode_minifloat(value, dtype)
    return raw.to(I8) & 0xF if dtype.bits == 4 else raw.to(storage(dtype))


def _encode_bf16(value: Value) -> Value:
    code = value.code

    def by_arithmetic() -> Value:
        bits = value.view(I32)
        rounded = code.where(bits & 0x10000 != 0, bits + 0x8000, bits + 0x7FFF)  # Ties go to even.
        return (code.where(value != value, bits | 0x400000, rounded) >> 16).to(I16)

    def by_instruction() -> Value:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return code.intrinsic(name, vector(I16, value.lanes), value)

    if (code.isa, value.lanes) != (AVX512, AVX512.lanes) or not code.may_use("avx512bf16"):
        return by_arithmetic()
    # The instruction would flush subnormal numbers to zero.
    name, mask = "llvm.x86.avx512.fpclass.ps.512", vector(integer(1), value.lanes)
    are_subnormal = code.intrinsic(name, mask, value, code.constant(SUBNORMAL_CLASS, I32))
    are_normal = are_subnormal.view(I16).reduce(operator.or_) == 0
    return code.branch(are_normal, by_instruction, by_arithmetic)


def _saturate(value: Value, dtype: DataType) -> Value:
    code = value.code
    if not value.is_float:
        return code.clamp(value, int(dtype.min), int(dtype.max))
    value = code.where(value == value, value, 0.0)
    if value.element == F64:  # An f64 value is an exact integer sum, and needs no rounding.
        return code.clamp(value, dtype.min, dtype.max).to(I32)
    if dtype is DataType.s32:
        return code.where(value < 2.0**31, rint(code.max(value, dtype.min)).to(I32), MAGNITUDE)
    return (code.clamp(value, dtype.min, dtype.max) + ROUNDER).view(I32)


def _round_off(bits: Value, count: int) -> Value:
    """Drop the low `count` bits, rounding to nearest even."""
    return (bits + ((1 << (count - 1)) - 1) + (bits >> count & 1)) >> count


def _encode_minifloat(value: Value, dtype: DataType) -> Value:
    code, spec = value.code, _MINIFLOATS[dtype]
    # Of these types, only f16 overflows to infinity. The others saturate.
    limit = 2.0 ** math.frexp(dtype.max)[1] if dtype is DataType.f16 else dtype.max
    absolute = code.min(code.lanewise("fabs", value), limit)
    normal = _round_off(
        absolute.view(I32) - ((BIAS - spec.bias) << MANTISSA), MANTISSA - spec.mantissa
    )
    subnormal = (absolute + dtype.tiny * 2**MANTISSA).view(I32) & 0xFFFF
    magnitude = code.where(absolute < 2.0 ** (1 - spec.bias), subnormal, normal)
    raw = magnitude | (value.view(I32) & SIGN).shift_in_zeros(32 - dtype.bits)
    if not spec.has_negative_zero:
        raw = code.where(magnitude == 0, 0, raw)
    return code.where(value != value, spec.nan or 0, raw)


def copy_sign(absolute: Value, source: Value) -> Value:
    return absolute.code.lanewise("copysign", absolute, source)


def rint(x: Value) -> Value:
    code = x.code
    if code.isa != PORTABLE:
        return code.lanewise("nearbyint", x)
    absolute, whole = code.lanewise("fabs", x), 2.0**MANTISSA
    return code.where(absolute < whole, copy_sign(absolute + whole - whole, x), x)
