// Narrow weights, widened in registers into the matrix units' operands.
//
// hopper/method.py lays the weights out so that one 16-byte load gives a thread its operands for
// several wgmmas. Of the eight elements of one wgmma, i and i + 4 make up register i; even
// registers belong to the thread's first column and odd ones to its second.

constexpr int BOX_MMAS = 16 / WEIGHT_BITS;
constexpr int MMA_WORDS = WEIGHT_BITS / 4;
constexpr int STAGE_MMAS = ATOMS * ATOM_MMAS;
constexpr int STAGE_GROUPS = STAGE_K / GROUP_K;
constexpr int PANEL_GROUPS = PANEL_STEPS * STAGE_GROUPS;
// Where instructions are the limit, a group's sums are scaled rather than each of its weights.
constexpr bool SCALES_SUMS = SCALED && PAIRWISE && BY_WARP;

// How to widen one column over one group of K, in the form that `widen` wants.
struct alignas(8) Widening {
  u32 scale, zero;
};
static_assert(!SCALED || PANEL_GROUPS * SLAB * sizeof(Widening) <= DESK_BYTES,
              "the panel must fit");

// Two values of src's type in a register.
#define PAIRS(name, instruction)                                   \
  FUNCTION u32 name(u32 a, u32 b) {                                \
    asm(instruction "." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a;                                                      \
  }
PAIRS(pair_sub, "sub.rn")
PAIRS(pair_mul, "mul.rn")
FUNCTION u32 pair_fma(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
FUNCTION u32 pair(float low, float high) {
  u32 both;
  asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  return both;
}

// (a & b) ^ c in one instruction, which the compiler will not use when b and c are both constants.
FUNCTION u32 and_xor(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// An integer written into the mantissa of 2^mantissa_bits is that much more than it, exactly.
// Flipping a signed one's top bit first makes it unsigned, and larger by BIAS.
constexpr int BIAS = WEIGHTS_SIGNED ? 1 << (WEIGHT_BITS - 1) : 0;

#if PAIRWISE  // 4-bit weights, with scales and zero points that src's type can carry
constexpr int MANTISSA_BITS = BF16 ? 7 : 10;
constexpr int EXPONENT_BIAS = BF16 ? 127 : 15;
FUNCTION constexpr u32 pair_of_powers(int exponent) {
  return ((EXPONENT_BIAS + exponent) << MANTISSA_BITS) * 0x10001u;
}

FUNCTION Widening prepare(float scale, float zero) {
  const float offset = (1 << MANTISSA_BITS) + BIAS + zero;
  if (SCALES_SUMS) return {__float_as_uint(scale), pair(offset, offset)};
  // A scale with more bits than bf16 becomes the sum of two, so that a weight is rounded once.
  const float rest = scale - __uint_as_float(pair(0.0f, scale));
  return {pair(scale, LONG_SCALES ? rest : scale), pair(offset, offset)};
}

FUNCTION u32 widen(const u32* words, int i, Widening with) {
  u32 value;
  if (WEIGHTS_INTEGER) {
    value = and_xor(*words >> 4 * i, 0x000f000f, pair_of_powers(MANTISSA_BITS) | BIAS * 0x10001);
    value = pair_sub(value, with.zero);
  } else {  // e2m1: its bits as the lowest exponents of the wider type, then moved up
    const int shift = MANTISSA_BITS - 1 - 4 * i;
    const u32 magnitude = shift >= 0 ? *words << shift : *words >> -shift;
    const u32 sign = *words << (12 - 4 * i) & 0x80008000;
    value = and_xor(magnitude, 0x00070007 << (MANTISSA_BITS - 1), sign);
    value = pair_mul(value, pair_of_powers(EXPONENT_BIAS - 1));
  }
  if (!SCALED || SCALES_SUMS) return value;
  if (!LONG_SCALES) return pair_mul(value, with.scale);
  const u32 high = __byte_perm(with.scale, 0, 0x1010), low = __byte_perm(with.scale, 0, 0x3232);
  return pair_fma(value, high, pair_mul(value, low));
}
#else  // anything else, one element at a time in f32
constexpr float TWO_TO_23 = 8388608.0f;

FUNCTION Widening prepare(float scale, float zero) {
  return {__float_as_uint(scale), __float_as_uint(TWO_TO_23 + BIAS + zero)};
}

FUNCTION float widen_one(const u32* words, int element, Widening with) {
  const u32 word = words[element * WEIGHT_BITS / 32], shift = element * WEIGHT_BITS % 32;
  const u32 base = __float_as_uint(TWO_TO_23);
  const u32 biased = WEIGHT_BITS == 8
                         ? __byte_perm(word ^ BIAS * 0x01010101u, base, 0x7650 + shift / 8)
                         : and_xor(word >> shift, 15, base | BIAS);
  const float value = WEIGHTS_INTEGER ? __uint_as_float(biased) - __uint_as_float(with.zero)
                                      : decode_weight(word >> shift & ((1 << WEIGHT_BITS) - 1));
  return SCALED ? value * __uint_as_float(with.scale) : value;
}

FUNCTION u32 widen(const u32* words, int i, Widening with) {
  if (WEIGHTS_E4M3) {  // the hardware converts two of these at once, to f16
    u32 both;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(both)
        : "h"(u16(__byte_perm(words[0], words[1], 0x40 + 0x11 * i))));
    const float scale = SCALED ? __uint_as_float(with.scale) : 1.0f;
    return BF16 || SCALED ? pair(decode_f16(both) * scale, decode_f16(both >> 16) * scale) : both;
  }
  return pair(widen_one(words, i, with), widen_one(words, i + 4, with));
}
#endif

// A thread's share of the scales and zero points of PANEL_STEPS stages: one column's, in every
// other group. It is fetched a panel ahead, from any layout, and not touched until it is needed.
struct PanelShare {
  static constexpr int APART = WARPGROUP / SLAB, COUNT = SCALED ? PANEL_GROUPS / APART : 1;
  u32 scales[COUNT], zeros[COUNT];

  FUNCTION int group(int i) { return i * APART + threadIdx.x % WARPGROUP / SLAB; }
  FUNCTION Place place(const Args& args, const Tile& tile, int step, int i) {
    const int last_k = min(tile.step_end * STAGE_K, args.k) - 1;
    return {tile.batch, min(u32(step * STAGE_K + group(i) * GROUP_K), u32(last_k)),
            min(tile.column + threadIdx.x % SLAB, args.n - 1u)};
  }

  METHOD void fetch(const Args& args, const Tile& tile, int step) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      scales[i] = fetch_weights_scale(args, place(args, tile, step, i));
      zeros[i] = fetch_weights_zero(args, place(args, tile, step, i));
    }
  }

  // The two columns that a thread multiplies, which are 8 apart, go side by side.
  METHOD void put(const Args& args, const Tile& tile, int step, Widening* panel) const {
    const int column = threadIdx.x % SLAB;
    const int slot = (column & ~15) | (column & 7) << 1 | (column & 8) >> 3;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Place at = place(args, tile, step, i);
      panel[group(i) * SLAB + slot] =
          prepare(weights_scale(args, at, scales[i]), weights_zero(args, at, zeros[i]));
    }
  }
};

// Gives a thread's operand for each of a stage's products in turn.
struct Widener {
  const Ring& ring;
  int warpgroup;
  const Widening* panel;  // from this stage's first group on
  Widening with[2] = {prepare(1.0f, 0.0f), prepare(1.0f, 0.0f)};
  uint4 box;

  METHOD void next(int i, u32 (&operand)[4]) {
    const int thread = threadIdx.x % WARPGROUP;
    if (i % BOX_MMAS == 0)
      box = reinterpret_cast<const uint4*>(ring.weights(i / BOX_MMAS, warpgroup))[thread];
    if (SCALED && i * MMA_K % GROUP_K == 0) {
      const uint4 both =
          reinterpret_cast<const uint4*>(panel + i * MMA_K / GROUP_K * SLAB)[thread / 4];
      with[0] = {both.x, both.y}, with[1] = {both.z, both.w};
    }
    const u32 words[] = {box.x, box.y, box.z, box.w};
#pragma unroll
    for (int r = 0; r < 4; ++r) operand[r] = widen(words + i % BOX_MMAS * MMA_WORDS, r, with[r % 2]);
  }
};
