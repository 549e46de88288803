// Wrappers for PTX instructions that every card from compute capability 8.0 on has. Shared memory
// is named by 32-bit addresses throughout, which is how the instructions take it.

#define METHOD __device__ __forceinline__

constexpr int WARP_SIZE = 32;

// WORDS registers that move in one access, from or to memory aligned to their size or to 16 bytes.
template <int WORDS> struct alignas(WORDS < 4 ? 4 * WORDS : 16) Words {
  u32 at[WORDS];
};

FUNCTION u32 address_of(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Predicated stores. For an `if`, the compiler would branch, and could not schedule across it.
#define PREDICATED(instruction) "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction "; }"
#define STORE_IF(operands, ...) \
  asm volatile(PREDICATED("st.global." operands)::"r"(u32(predicate)), "l"(address), __VA_ARGS__)
template <int BYTES> FUNCTION void store_if(bool predicate, u8* address, const u32 (&w)[4]) {
  if (BYTES == 1) STORE_IF("u8 [%1], %2", "r"(w[0]));
  if (BYTES == 2) STORE_IF("u16 [%1], %2", "r"(w[0]));
  if (BYTES == 4) STORE_IF("u32 [%1], %2", "r"(w[0]));
  if (BYTES == 8) STORE_IF("v2.u32 [%1], {%2, %3}", "r"(w[0]), "r"(w[1]));
  if (BYTES == 16)
    STORE_IF("v4.u32 [%1], {%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// Copies `bytes` from global memory, and fills the rest of a chunk of 16 bytes with zeros.
FUNCTION void copy_async(u32 to, const u8* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

FUNCTION void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
FUNCTION void ldmatrix_x4(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

FUNCTION void ldmatrix_x4_transposed(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

// Adds the product of the fragments `a` and `b` to the four accumulators `d`.
#define MMA_SYNC(shape_and_types, constraint)                                   \
  asm("mma.sync.aligned." shape_and_types                                       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// HALF names the 16-bit float type: "f16" or "bf16".
FUNCTION void mma_halves(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  const u32 b[] = {b0, b1};
  MMA_SYNC("m16n8k16.row.col.f32." HALF "." HALF ".f32", "+f");
}

constexpr u32 EACH_BYTE = 0x01010101, SIGNS = 0x80 * EACH_BYTE;

// Computes (a & b) ^ c in one lop3, which the compiler does not use when b and c are both
// constants.
FUNCTION u32 and_xor(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Converts the low or the high two of a word's four e4m3 codes to a pair of f16s, exactly.
FUNCTION u32 e4m3_to_f16(u32 word, int half) {
  u32 pair;
#ifdef NATIVE_F8
  u16 halves[2];  // Unpacked like this, the upper half needs no shift.
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
#else
  // A magnitude moves down by one bit, so that the subnormals line up, and is then 2^8 too small.
  // Only NaN's carries into the bit that is left free, which makes its exponent all ones.
  constexpr u32 TWO_TO_8 = 0x5c005c00;
  const u32 magnitudes = word & ~SIGNS, moved = and_xor(magnitudes + EACH_BYTE, SIGNS, magnitudes);
  const u32 high = and_xor(word ^ moved >> 1, SIGNS, moved >> 1), low = word << 7 & SIGNS;
  pair = __byte_perm(low, high, half ? 0x7362 : 0x5140);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(TWO_TO_8));
#endif
  return pair;
}
