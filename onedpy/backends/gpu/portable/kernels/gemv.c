// The matmul for a few rows, which is bound by memory and needs no matrix units. It reads each
// weight once, in a vector, and widens it in a register.
//
// In each step a thread multiplies a patch of DEPTH by COLUMNS weights, which lies within one group
// of K, while it loads the next. src waits in shared memory, already dequantised.

#ifndef WAVE
#define WAVE TEAMS  // Without shuffles, all the sums meet in shared memory.
#endif

// The threads of a team share their columns, and each has its own part of a step along K.
#define TEAM (THREADS / TEAMS)
#define STEP_K (TEAM * DEPTH)
#define PATCH_WORDS (DEPTH * COLUMNS * BITS / 32)
#define VECTOR (ALONG_K ? DEPTH : COLUMNS)
#define PITCH (DEPTH + 4)  // Four words of padding keep neighbours' src in different banks.
#define WAVES (THREADS / WAVE)
#define SRC_WORDS (TILE_M * TEAM * PITCH)
#define SUM_WORDS (WAVES * TILE_M * TILE_N)

// Returns the weight at bit `at` of a patch, less its zero point. The compiler cannot see that
// `one` is 1, so it keeps its multiples in registers, and masks and merges in one instruction.
FUNCTION float widen(const u32* words, int at, u32 one, float zero) {
#if defined(BIAS)
  // An integer that is written into the mantissa of 2^23 gives exactly their sum. One that is left
  // up to 12 bits too high needs no shift, since the multiplication that corrects that is free.
  const int shift = at % 16;
  const u32 mask = (1u << BITS) - 1, biased = words[at / 32] ^ ~0u / mask * BIAS * one;
  const float sum = as_float((biased >> (at & 16) & mask << shift) | ((127u + 23) << 23) * one);
  return fma(sum, power_of_two(-shift), -(power_of_two(23 - shift) + BIAS + zero));
#elif BITS == 4
  // An e2m1 code lines up with the lowest exponents of f16, and one word has room for two of those.
  const u32 codes = words[at / 32] >> at % 16;
  const u32 pair = (codes << 9 & 0x0e000e00u) | (codes << 12 & 0x80008000u);
  return decode_f16(pair >> (at & 16) & 0xffff) * power_of_two(14) - zero;
#else
  return DECODE((u32)get_bits(words, at, BITS)) - zero;
#endif
}

typedef struct {
  u32 words[PATCH_WORDS];
  float scales[COLUMNS], zeros[COLUMNS];
} Patch;

// A patch past the end of K or N is clamped to the last one, so that no load needs a branch.
#define LOAD_PATCH(patch, first_k)                                                       \
  UNROLL for (int i = 0; i < PATCH_WORDS; i++) patch.words[i] = 0;                       \
  UNROLL for (int i = 0; i < DEPTH * COLUMNS / VECTOR; i++) {                            \
    const index_t k = lesser(first_k + own_k, $k - DEPTH) + (ALONG_K ? 0 : i);           \
    const index_t n = lesser(own_n + (ALONG_K ? i : 0), $n - (ALONG_K ? 1 : COLUMNS));   \
    load_vector(patch.words, i * VECTOR * BITS, VECTOR * BITS, $data, $offset / VECTOR); \
  }                                                                                      \
  UNROLL for (int i = 0; i < COLUMNS; i++) {                                             \
    const index_t k = lesser(first_k + own_k, $k - DEPTH), n = lesser(own_n + i, $n - 1);\
    patch.scales[i] = $scale, patch.zeros[i] = $zero;                                    \
  }

DEEP_KERNEL(gemv)($parameters) {
  ENTER();
  SHARED u32x4 buffer[(SRC_WORDS > SUM_WORDS ? SRC_WORDS : SUM_WORDS) / 4];
  const index_t thread = THREAD_ID, team = thread % TEAMS, member = thread / TEAMS;

  $locate_tile

  const index_t own_k = member * DEPTH, own_n = first_n + team * COLUMNS;
  sum_t sums[TILE_M][COLUMNS] = {{0}};
  Patch next;
  LOAD_PATCH(next, 0)
  for (index_t first_k = 0; first_k < $k; first_k += STEP_K) {
    UNROLL for (int e = 0; e < TILE_M * STEP_K; e += THREADS) {
      const index_t row = e / STEP_K, place = e % STEP_K + thread;
      const index_t m = lesser(first_m + row, end_m - 1), k = lesser(first_k + place, $k - 1);
      ((SHARED_POINTER u32*)buffer)[(row * TEAM + place / DEPTH) * PITCH + place % DEPTH] =
          as_uint($src);
    }
    BARRIER();
    const Patch patch = next;
    LOAD_PATCH(next, first_k + STEP_K)
    float partial[TILE_M][COLUMNS] = {{0}};
    UNROLL for (int k = 0; k < DEPTH; k += 4) {
      float x[TILE_M][4];
      UNROLL for (int row = 0; row < TILE_M; row++) {
        const u32x4 four = buffer[((row * TEAM + member) * PITCH + k) / 4];
        x[row][0] = as_float(four.x), x[row][1] = as_float(four.y);
        x[row][2] = as_float(four.z), x[row][3] = as_float(four.w);
      }
      UNROLL for (int e = 0; e < 4 * COLUMNS; e++) {
        const int j = e / COLUMNS, column = e % COLUMNS;
        const int at = ALONG_K ? column * DEPTH + k + j : (k + j) * COLUMNS + column;
        const float weight = widen(patch.words, at * BITS, $one, patch.zeros[column]);
        UNROLL for (int row = 0; row < TILE_M; row++)
          partial[row][column] = fma(x[row][j], weight, partial[row][column]);
      }
    }
    UNROLL for (int e = 0; e < TILE_M * COLUMNS; e++) {
      const int row = e / COLUMNS, column = e % COLUMNS;
      const sum_t sum =
          MULTIPLY_ADD((sum_t)partial[row][column], (sum_t)patch.scales[column], sums[row][column]);
      sums[row][column] = first_k + own_k < $k ? sum : sums[row][column];
    }
    BARRIER();
  }

  // The sums are added within each wave and then across the waves, always in the same order.
  SHARED_POINTER sum_t* of_waves = (SHARED_POINTER sum_t*)buffer;
  UNROLL for (int e = 0; e < TILE_M * COLUMNS; e++) {
    const int row = e / COLUMNS, column = e % COLUMNS;
    sum_t sum = sums[row][column];
#if WAVE > TEAMS
    UNROLL for (int lanes = TEAMS; lanes < WAVE; lanes *= 2) sum += SHUFFLE_XOR(sum, lanes);
#endif
    if (thread % WAVE < TEAMS)
      of_waves[(thread / WAVE * TILE_M + row) * TILE_N + team * COLUMNS + column] = sum;
  }
  BARRIER();
  const index_t m = first_m + thread / TILE_N, n = first_n + thread % TILE_N;
  if (thread >= TILE_M * TILE_N || m >= end_m || n >= $n) return;
  sum_t sum = 0;
  for (int wave = 0; wave < WAVES; wave++) sum += of_waves[wave * TILE_M * TILE_N + thread];
  real x = (real)sum;
  $epilogue
  STORE($dst_offset, $code);
}
