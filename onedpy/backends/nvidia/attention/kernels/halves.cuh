// The 16-bit floats that attention's matrix units multiply, which are HALF: "f16" or "bf16".

constexpr float LOG2_E = 1.4426950408889634f;

FUNCTION u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUNCTION void mma(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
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
