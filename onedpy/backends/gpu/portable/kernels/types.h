// Every data type: from its bits to a number, and back.
//
// A dialect header comes first, and defines:
//   u8, u16, u32, u64, i64, and u32x2 and u32x4 with fields x, y, z, w
//   as_float, as_uint, as_double, as_ulong     reinterpretation
//   KERNEL(name), FUNCTION, UNROLL, GLOBAL, SHARED, SHARED_POINTER
//   THREAD_ID, BLOCK_ID, BARRIER()
// and, where the hardware has them, WAVE with SHUFFLE_XOR(value, lanes) and WARP_MAX(word), and its
// own instructions under NATIVE_ROUND, NATIVE_DOT, NATIVE_F16, NATIVE_BF16, NATIVE_F8 and
// NATIVE_LOGISTIC.

#ifndef SIZE
#define SIZE i64  // The type of a size parameter. Its slot in a launch is always 64 bits.
#endif
#ifndef DEEP_KERNEL
#define DEEP_KERNEL KERNEL  // Such a kernel needs loads in flight more than it needs occupancy.
#endif
#ifndef PREFETCH
#define PREFETCH(address)  // It has no visible effect, so it may come before ENTER.
#endif
#ifndef ENTER
#define ENTER()  // Every kernel starts with this, where it can wait for an overlapping launch.
#define ENTER_BEFORE_MATMUL ENTER
#endif

#define F32_NAN as_float(0x7fc00000u)
#define F32_INFINITY as_float(0x7f800000u)
#define S32_MAX 2147483647
#define S32_MIN (-S32_MAX - 1)

#if defined(NATIVE_LOGISTIC) && defined(PREFERS_FAST_LOGISTIC)
#define logistic fast_logistic
#else
#define logistic(x) (1 / (1 + exp(-(x))))
#endif
// What a softmax subtracts. It is 0 for values that are all -inf, since -inf less itself is NaN.
#define shift_for(largest) ((largest) == -F32_INFINITY ? 0 : (largest))

// Integers: every value is first brought into s32, saturating, with NaN as 0.

#ifndef NATIVE_ROUND
FUNCTION int round_float(float x) {
  return x != x ? 0 : x >= 2147483648.0f ? S32_MAX : (int)rint(fmax(x, -2147483648.0f));
}
#endif

FUNCTION int narrow(i64 x) { return x > S32_MAX ? S32_MAX : x < S32_MIN ? S32_MIN : (int)x; }
FUNCTION int saturate_int(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

FUNCTION i64 decode_s64(u64 code) { return (i64)code; }
FUNCTION int decode_s32(u32 code) { return (int)code; }
FUNCTION int decode_s8(u32 code) { return (signed char)code; }
FUNCTION int decode_u8(u32 code) { return (int)code; }
FUNCTION int decode_s4(u32 code) { return (int)(code ^ 8) - 8; }
FUNCTION int decode_u4(u32 code) { return (int)code; }

FUNCTION u32 encode_s32(int x) { return (u32)x; }
FUNCTION u32 encode_s8(int x) { return (u32)saturate_int(x, -128, 127) & 0xff; }
FUNCTION u32 encode_u8(int x) { return (u32)saturate_int(x, 0, 255); }
FUNCTION u32 encode_s4(int x) { return (u32)saturate_int(x, -8, 7) & 0xf; }
FUNCTION u32 encode_u4(int x) { return (u32)saturate_int(x, 0, 15); }

#ifndef NATIVE_DOT
// Adds to `sum` the products of the four s8 in one word with those in another.
FUNCTION int dot_s8x4(int a, int b, int sum) {
  UNROLL for (int at = 0; at < 32; at += 8) sum += decode_s8(a >> at) * decode_s8(b >> at);
  return sum;
}
#endif

// Narrow floats, described by the width of their mantissa and the bias of their exponent.

FUNCTION float power_of_two(int exponent) { return as_float((u32)(127 + exponent) << 23); }

FUNCTION float decode_finite(u32 code, int bits, int mantissa, int bias) {
  const u32 magnitude = code & ((1u << (bits - 1)) - 1);
  const float value = magnitude >> mantissa
                          ? as_float((magnitude << (23 - mantissa)) + ((u32)(127 - bias) << 23))
                          : (float)magnitude * power_of_two(1 - bias - mantissa);
  return code == magnitude ? value : -value;
}

// Rounds to nearest even, and stops at the code `largest`. x is not NaN.
FUNCTION u32 encode_finite(float x, int bits, int mantissa, int bias, u32 largest) {
  const int dropped = 23 - mantissa;
  const u32 word = as_uint(fabs(x));
  const u32 nudge = (1u << (dropped - 1)) - 1 + (word >> dropped & 1);
  const u32 code = fabs(x) < power_of_two(1 - bias)
                       ? (u32)rint(fabs(x) * power_of_two(bias - 1 + mantissa))
                       : ((word + nudge) >> dropped) - ((u32)(127 - bias) << mantissa);
  return (code < largest ? code : largest) | as_uint(x) >> 31 << (bits - 1);
}

FUNCTION float decode_f32(u32 code) { return as_float(code); }
FUNCTION u32 encode_f32(float x) { return as_uint(x); }

FUNCTION float decode_bf16(u32 code) { return as_float(code << 16); }
#ifndef NATIVE_BF16
FUNCTION u32 encode_bf16(float x) {
  return x != x ? 0x7fc0 : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16;
}
#endif

#ifndef NATIVE_F16
FUNCTION float decode_f16(u32 code) {
  if ((code & 0x7c00) != 0x7c00) return decode_finite(code, 16, 10, 15);
  return code & 0x3ff ? F32_NAN : code >> 15 ? -F32_INFINITY : F32_INFINITY;
}
FUNCTION u32 encode_f16(float x) { return x != x ? 0x7e00 : encode_finite(x, 16, 10, 15, 0x7c00); }
#endif

FUNCTION float decode_f8_e5m2(u32 code) { return decode_f16(code << 8); }
#ifndef NATIVE_F8
FUNCTION float decode_f8_e4m3(u32 code) {
  return (code & 0x7f) == 0x7f ? F32_NAN : decode_finite(code, 8, 3, 7);
}
FUNCTION u32 encode_f8_e4m3(float x) { return x != x ? 0x7f : encode_finite(x, 8, 3, 7, 0x7e); }
FUNCTION u32 encode_f8_e5m2(float x) { return x != x ? 0x7e : encode_finite(x, 8, 2, 15, 0x7b); }
#endif

// The fnuz types have no negative zero: its code is their one NaN.
FUNCTION float decode_fnuz(u32 code, int mantissa, int bias) {
  return code == 0x80 ? F32_NAN : decode_finite(code, 8, mantissa, bias);
}
FUNCTION u32 encode_fnuz(float x, int mantissa, int bias) {
  if (x != x) return 0x80;
  const u32 code = encode_finite(x, 8, mantissa, bias, 0x7f);
  return code == 0x80 ? 0 : code;
}
FUNCTION float decode_f8_e4m3fnuz(u32 code) { return decode_fnuz(code, 3, 8); }
FUNCTION float decode_f8_e5m2fnuz(u32 code) { return decode_fnuz(code, 2, 16); }
FUNCTION u32 encode_f8_e4m3fnuz(float x) { return encode_fnuz(x, 3, 8); }
FUNCTION u32 encode_f8_e5m2fnuz(float x) { return encode_fnuz(x, 2, 16); }

FUNCTION float decode_f4_e2m1(u32 code) { return decode_finite(code, 4, 1, 1); }
FUNCTION u32 encode_f4_e2m1(float x) { return x != x ? 0 : encode_finite(x, 4, 1, 1, 7); }

// Code 0 is 2^-127, a subnormal f32.
FUNCTION float decode_e8m0(u32 code) {
  return code == 0xff ? F32_NAN : as_float(code ? code << 23 : 1u << 22);
}
FUNCTION u32 encode_e8m0(float x) { return as_uint(x) >> 23 & 0xff; }

#if USES_DOUBLE  // Some devices have no f64.
FUNCTION double decode_f64(u64 code) { return as_double(code); }
FUNCTION u64 encode_f64(double x) { return as_ulong(x); }
// Truncates, and sets the last bit if any were lost: rounding that again is exact.
FUNCTION float round_to_odd(double x) {
  const float nearest = (float)x;
  return as_float((as_uint(nearest) - (fabs(nearest) > fabs(x))) | (nearest != x));
}
FUNCTION int round_double(double x) {
  return x != x ? 0 : (int)rint(fmin(fmax(x, (double)S32_MIN), (double)S32_MAX));
}
#endif
