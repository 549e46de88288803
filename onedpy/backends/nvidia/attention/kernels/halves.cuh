// The 16-bit floats that attention's matrix units multiply, which are HALF: "f16" or "bf16".

constexpr float LOG2_E = 1.4426950408889634f;

FUNCTION u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUNCTION float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FUNCTION float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// Combines a value across the lanes that differ in the bits from FIRST to below END.
template <int FIRST, int END, class Combine> FUNCTION float across_lanes(float x, Combine combine) {
#pragma unroll
  for (int lanes = FIRST; lanes < END; lanes *= 2) x = combine(x, SHUFFLE_XOR(x, lanes));
  return x;
}
struct Larger {
  METHOD float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Plus {
  METHOD float operator()(float a, float b) const { return a + b; }
};
