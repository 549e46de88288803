// Dequantises narrow weights in registers, into A fragments of a 16-bit src's type.
//
// Of a fragment's eight elements, register i takes nibbles i and i + 4, or bytes 2i and 2i + 1.
// There are two ways to do it, which gemm/dequantization.py chooses between. Each says which scales
// and zero points it `takes`, encodes them as `params`, and applies those in `dequantize`.

// The scale and zero point of one column and one group of K.
struct alignas(8) DequantParams {
  u32 scale, zero;
};

constexpr float LARGEST_F16 = 65504.0f;

// No weight of a group is larger than this, once it is dequantised. That includes the code 0 that
// pads K, whose infinity would turn src's padding of 0 into NaN.
FUNCTION float weight_bound(float scale, float zero) {
  return (LARGEST_WEIGHT + fabsf(zero)) * fabsf(scale);
}
FUNCTION bool overflows(float scale, float zero) {
  return MAY_OVERFLOW && weight_bound(scale, zero) > LARGEST_F16;
}

// These compute on half2 values: two of src's type in one register.
FUNCTION u32 half2_fma(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
#if BF16 && __CUDA_ARCH__ < 900  // Before Hopper, fma is the only arithmetic on bf16.
constexpr u32 MINUS_ONES = 0xbf80bf80, MINUS_ZEROS = 0x80008000;
FUNCTION u32 half2_sub(u32 a, u32 b) { return half2_fma(b, MINUS_ONES, a); }
FUNCTION u32 half2_mul(u32 a, u32 b) { return half2_fma(a, b, MINUS_ZEROS); }
#else
#define HALF2_OP(name, instruction)                                \
  FUNCTION u32 name(u32 a, u32 b) {                                \
    asm(instruction "." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a;                                                      \
  }
HALF2_OP(half2_sub, "sub.rn")
HALF2_OP(half2_mul, "mul.rn")
#endif
FUNCTION u32 make_half2(float low, float high) {
  u32 both;
  asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  return both;
}

// Dequantises any weights, one element at a time, in f32.
struct InSingles {
  static constexpr bool SCALES_ACCUMULATORS = false, TAKES_EXPONENTS = false;
  static constexpr bool TAKES_ALL = !MAY_OVERFLOW;
  // An integer that is written into the mantissa of this number gives exactly their sum.
  static constexpr float BASE = two_to(23);

  FUNCTION bool takes(float scale, float zero) { return !overflows(scale, zero); }
  FUNCTION DequantParams params(float scale, float zero, int) {
    return {__float_as_uint(scale), __float_as_uint(BASE + BIAS + zero)};
  }
  FUNCTION float zero_of(DequantParams params) {
    return __uint_as_float(params.zero) - (BASE + BIAS);
  }

  FUNCTION float dequantize_one(const u32* words, int element, DequantParams params) {
    const u32 word = words[element * WEIGHT_BITS / 32], shift = element * WEIGHT_BITS % 32;
    const u32 base = __float_as_uint(BASE);
    const u32 biased = WEIGHT_BITS == 8
                           ? __byte_perm(word ^ BIAS * 0x01010101u, base, 0x7650 + shift / 8)
                           : and_xor(word >> shift, 15, base | BIAS);
    const float value = WEIGHTS_INTEGER ? __uint_as_float(biased) - __uint_as_float(params.zero)
                                        : decode_weight(word >> shift & ((1 << WEIGHT_BITS) - 1));
    return SCALED ? value * __uint_as_float(params.scale) : value;
  }

  FUNCTION u32 dequantize(const u32* words, int i, DequantParams params) {
    if (WEIGHTS_E4M3) {
      const u32 both = e4m3_to_f16(words[i / 2], i % 2);
      const float scale = __uint_as_float(params.scale);
      return make_half2(decode_f16(both) * scale, decode_f16(both >> 16) * scale);
    }
    const int first = WEIGHT_BITS == 4 ? i : 2 * i, stride = WEIGHT_BITS == 4 ? 4 : 1;
    return make_half2(dequantize_one(words, first, params),
                      dequantize_one(words, first + stride, params));
  }
};

constexpr int MANTISSA_BITS = BF16 ? 7 : 10;
constexpr int EXPONENT_BIAS = BF16 ? 127 : 15;
constexpr bool WEIGHTS_E2M1 = WEIGHT_BITS == 4 && !WEIGHTS_INTEGER;

// Moves two e2m1 codes to the lowest exponents of src's type, where both types' subnormals line up.
FUNCTION u32 spread_e2m1(u32 word, int i) {
  constexpr u32 PAIR_SIGNS = 0x80008000, MAGNITUDES = 0x00070007 << (MANTISSA_BITS - 1);
  if (BF16) {  // One multiplication makes two copies of a code, too far apart to overlap.
    const u32 codes = word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
    return codes * ((1 << 12 | 1 << (MANTISSA_BITS - 1)) >> i % 2 * 4) & (PAIR_SIGNS | MAGNITUDES);
  }
  const int shift = MANTISSA_BITS - 1 - 4 * i;
  const u32 magnitudes = shift >= 0 ? word << shift : word >> -shift;
  return and_xor(magnitudes, MAGNITUDES, word << (12 - 4 * i) & PAIR_SIGNS);
}

// Dequantises 4-bit or e4m3 weights two at a time, in src's type.
struct InPairs {
  // With few rows it is cheaper to scale the accumulators, but e2m1 needs a multiplication anyway.
  static constexpr bool SCALES_ACCUMULATORS = SCALED && MAY_SCALE_ACCUMULATORS && !WEIGHTS_E2M1;
  // A weight is converted to 2^-SHIFT times its value, and its scale is that much larger. For e2m1
  // that is the cheapest conversion. For f16 it keeps a small scale from being subnormal.
  static constexpr int SHIFT = WEIGHTS_E2M1                                ? EXPONENT_BIAS - 1
                               : SCALES_EXCEED_F16 && !SCALES_ACCUMULATORS ? MANTISSA_BITS
                                                                           : 0;
  // The shift leaves room for scales up to 2 or more, and this leaves room for all those of e4m3.
  // The sums are then too small by a factor of 2^HEADROOM.
  static constexpr int HEADROOM = WEIGHTS_E2M1 && E4M3_SCALES ? 8 : 0;
  static constexpr bool LIMITS_SCALES = SCALED && SHIFT && !HEADROOM;
  static constexpr float LARGEST_SCALE = two_to(LIMITS_SCALES ? EXPONENT_BIAS - SHIFT : 0);
  static constexpr float LARGEST_ZERO = 112.0f;  // Added to 2^7 and a BIAS, it is still a bf16.
  static constexpr bool TAKES_EXPONENTS = BF16 && WEIGHTS_E2M1 && E8M0_SCALES;
  static constexpr bool TAKES_ALL =
      !(WIDE_ZERO_POINTS || LIMITS_SCALES || (MAY_OVERFLOW && !SCALES_ACCUMULATORS));

  FUNCTION bool takes(float scale, float zero) {
    return !(WIDE_ZERO_POINTS && fabsf(zero) > LARGEST_ZERO) &&
           !(LIMITS_SCALES && fabsf(scale) > LARGEST_SCALE) &&
           (SCALES_ACCUMULATORS || !overflows(scale, zero));
  }

  // An integer that is written into the mantissa of 2^MANTISSA_BITS gives exactly their sum. f16's
  // mantissa has room for the second column's nibbles where they are, which saves their shift.
  FUNCTION constexpr int unshifted(int column) { return BF16 ? 0 : 4 * column; }

  FUNCTION DequantParams params(float scale, float zero, int column) {
    const float offset = (two_to(MANTISSA_BITS - unshifted(column)) + BIAS + zero) * two_to(-SHIFT);
    const u32 offsets = WEIGHTS_INTEGER ? make_half2(offset, offset) : 0;
    if (SCALES_ACCUMULATORS) return {__float_as_uint(scale), offsets};
    scale *= two_to(SHIFT - HEADROOM);
    // A scale with more bits than src's type becomes the sum of two, so a weight is rounded once.
    const u32 rounded = make_half2(scale, 0.0f);
    const float rest = scale - (BF16 ? decode_bf16(rounded) : decode_f16(rounded));
    return {make_half2(scale, WIDE_SCALES ? rest : scale), offsets};
  }

  FUNCTION u32 dequantize(const u32* words, int i, DequantParams params) {
    u32 value;
    if constexpr (WEIGHTS_INTEGER) {
      const int at = unshifted(i % 2), exponent = EXPONENT_BIAS + MANTISSA_BITS - at - SHIFT;
      const u32 base = (exponent << MANTISSA_BITS | BIAS << at) * 0x10001u;
      value = half2_sub(and_xor(*words >> (4 * i - at), 0x000f000f << at, base), params.zero);
    } else if (WEIGHTS_E4M3) {
      value = e4m3_to_f16(words[i / 2], i % 2);
      if (BF16) value = make_half2(decode_f16(value), decode_f16(value >> 16));
    } else {
      value = spread_e2m1(*words, i);
    }
    if (!(SCALED || SHIFT) || SCALES_ACCUMULATORS) return value;
    if (!WIDE_SCALES) return half2_mul(value, params.scale);
    const u32 high = __byte_perm(params.scale, 0, 0x1010),
              low = __byte_perm(params.scale, 0, 0x3232);
    return half2_fma(value, high, half2_mul(value, low));
  }
};

// Where TAKES_EXPONENTS holds, an e8m0 code goes straight into the exponents of a bf16 pair.
constexpr u32 LARGEST_EXPONENT = 128;  // This is the code of InPairs::LARGEST_SCALE.
FUNCTION DequantParams params_of_exponent(u32 code) {
  return {(code + InPairs::SHIFT) * (0x10001u << MANTISSA_BITS), 0};
}

#if DEQUANTIZES_PAIRS
typedef InPairs Usual;
constexpr int HEADROOM = InPairs::HEADROOM;
#else
typedef InSingles Usual;
constexpr int HEADROOM = 0;
#endif
