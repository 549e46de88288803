// How the epilogue's threads divide a subtile, and how they load, compute and convert their
// elements.
//
// In each pass a thread has eight elements. They are in one row, in vectors of VECTOR_WIDTH, which
// interleave among threads so that a warp's accesses are coalesced. If rows are not aligned for
// vectors, a thread has two columns in each of four rows instead.
// If dst is blocked along M, a thread has eight rows of one column, in vectors of VECTOR_HEIGHT,
// and its neighbour has the other eight.

constexpr int THREAD_ELEMENTS = 8;
constexpr int VECTOR_ELEMENTS = VECTOR_WIDTH * VECTOR_HEIGHT;
constexpr int THREAD_COLUMNS = VECTOR_WIDTH > 1 ? THREAD_ELEMENTS : VECTOR_HEIGHT > 1 ? 1 : 2;
constexpr int PASS_THREAD_ROWS = THREAD_ELEMENTS / THREAD_COLUMNS;
constexpr int THREADS_PER_ROW = WARPGROUP_N / THREAD_COLUMNS;
constexpr int PASS_ROWS = WARPGROUP_SIZE * THREAD_ELEMENTS / WARPGROUP_N;
constexpr int PASSES = (SUBTILE_ROWS + PASS_ROWS - 1) / PASS_ROWS;

FUNCTION int thread_row(int pass) {
  if (VECTOR_HEIGHT > 1) return pass * PASS_ROWS + threadIdx.x % 2 * PASS_THREAD_ROWS;
  return pass * PASS_ROWS + threadIdx.x % WARPGROUP_SIZE / THREADS_PER_ROW * PASS_THREAD_ROWS;
}
FUNCTION int thread_row_offset(int i) { return i / THREAD_COLUMNS; }
FUNCTION int thread_column_offset(int i) {
  return i % THREAD_COLUMNS / VECTOR_WIDTH * VECTOR_WIDTH * THREADS_PER_ROW + i % VECTOR_WIDTH;
}
FUNCTION int thread_column(int i) {
  if (VECTOR_HEIGHT > 1) return threadIdx.x % WARPGROUP_SIZE / 2;
  return threadIdx.x % THREADS_PER_ROW * VECTOR_WIDTH + thread_column_offset(i);
}

// The integer type that holds the bits of one element.
template <int BITS> struct Code {
  typedef u32 Type;
};
template <> struct Code<64> {
  typedef u64 Type;
};

template <int BITS> FUNCTION typename Code<BITS>::Type load_code(const u8* base, u64 i) {
  if (BITS == 64) return load_64(base, i);
  return BITS == 32   ? load_32(base, i)
         : BITS == 16 ? load_16(base, i)
         : BITS == 8  ? load_8(base, i)
                      : load_4(base, i);
}

// A thread's elements of one operand, for one subtile. They are decoded only when they are used,
// since the first use waits for the load. Coordinates past the edge of dst are clamped to it.
template <int BITS, bool BY_ROW, bool BY_COLUMN, bool VECTORIZED> struct Fragment {
  static constexpr int EACH_PASS = BY_ROW ? PASS_THREAD_ROWS : 1;
  static constexpr int ROWS = BY_ROW ? PASSES * EACH_PASS : 1;
  static constexpr int COLUMNS = BY_COLUMN ? THREAD_COLUMNS : 1;
  static constexpr int STEP = VECTORIZED ? VECTOR_WIDTH : 1;
  typedef Words<VECTORIZED ? VECTOR_WIDTH * BITS / 32 : 1> Vector;

  Vector vectors[ROWS][COLUMNS / STEP];
  typename Code<BITS>::Type elements[ROWS][COLUMNS];

  template <class Offset>
  METHOD void load(const u8* base, const Tile& tile, u32 row, int pass, u32 n, Offset offset) {
#pragma unroll
    for (int j = 0; j < EACH_PASS * COLUMNS; j += STEP) {
      const int r = pass * EACH_PASS + j / COLUMNS, i = j % COLUMNS;
      const u64 at = offset(min(row + thread_row(pass) + j / COLUMNS, tile.row_end - 1u),
                            min(u32(tile.column) + thread_column(i), n - STEP));
      if (VECTORIZED)
        vectors[r][i / STEP] = *reinterpret_cast<const Vector*>(base + at * (BITS / 8));
      else elements[r][i] = load_code<BITS>(base, at);
    }
  }

  METHOD typename Code<BITS>::Type at(int pass, int i) const {
    const int r = (pass * PASS_THREAD_ROWS + thread_row_offset(i)) % ROWS;
    if (!VECTORIZED) return elements[r][i % COLUMNS];
    const int bit = i % STEP * BITS;
    return vectors[r][i / STEP].at[bit / 32] >> bit % 32 & u32(~0ull >> (64 - BITS));
  }
};

// These conversions fill a whole register at once, which is several times faster than one by one.
#define PACK(name, code, ...)                     \
  FUNCTION u32 name(const float* x) {             \
    u32 word;                                     \
    asm("{" code "}" : "=r"(word) : __VA_ARGS__); \
    return word;                                  \
  }
#define TWO "f"(x[0]), "f"(x[1])
#define FOUR TWO, "f"(x[2]), "f"(x[3])
// clang-format off
#define TO_FP8(type)                                      \
  ".reg .b16 low, high;"                                  \
  "cvt.rn.satfinite." type "x2.f32 low, %2, %1;"          \
  "cvt.rn.satfinite." type "x2.f32 high, %4, %3;"         \
  "mov.b32 %0, {low, high};"
#define TO_BYTES(type)                                    \
  ".reg .s32 a, b, c, d; .reg .b32 high;"                 \
  "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"         \
  "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"         \
  "cvt.pack.sat." type ".s32.b32 high, d, c, 0;"          \
  "cvt.pack.sat." type ".s32.b32 %0, b, a, high;"
// clang-format on
PACK(pack_f16, "cvt.rn.f16x2.f32 %0, %2, %1;", TWO)
PACK(pack_bf16, "cvt.rn.bf16x2.f32 %0, %2, %1;", TWO)
PACK(pack_s8, TO_BYTES("s8"), FOUR)
PACK(pack_u8, TO_BYTES("u8"), FOUR)
#ifdef NATIVE_F8
PACK(pack_f8_e4m3, TO_FP8("e4m3"), FOUR)
PACK(pack_f8_e5m2, TO_FP8("e5m2"), FOUR)
#else
#define BYTEWISE(encode) encode(x[0]) | encode(x[1]) << 8 | encode(x[2]) << 16 | encode(x[3]) << 24
FUNCTION u32 pack_f8_e4m3(const float* x) { return BYTEWISE(encode_f8_e4m3); }
FUNCTION u32 pack_f8_e5m2(const float* x) { return BYTEWISE(encode_f8_e5m2); }
#endif

// This takes one special-function instruction. Its absolute error is small, but near 0 its relative
// error is not.
FUNCTION float approx_logistic(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
  return fmaf(tanh, 0.5f, 0.5f);
}

// Computes x / y without the branch of the built-in division. All the work on y is shared by the
// elements that have the same divisor. One Newton step on the quotient rounds it as division does.
FUNCTION float fast_divide(float x, float y) {
  const float prescale = fabsf(y) < 0x1p-64f ? 0x1p64f : fabsf(y) > 0x1p64f ? 0x1p-64f : 1.0f;
  x *= prescale, y *= prescale;
  float approx;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(approx) : "f"(y));
  const float refined = fmaf(fmaf(-y, approx, 1.0f), approx, approx);
  // The refinement gives NaN if y is 0 or infinite.
  const float reciprocal = refined == refined ? refined : approx;
  const float estimate = x * reciprocal;
  const float quotient = fmaf(fmaf(-y, estimate, x), reciprocal, estimate);
  return quotient == quotient ? quotient : estimate;
}
