// Pooling, LRN, resampling and direct convolution: each output is a total over its taps in src.
//
// A thread owns a tile of LANES x RUN outputs. The lanes lie side by side along a dim in which they
// have the same taps. The run lies along a dim in which a window slides. That window is unrolled,
// so an element is loaded and decoded once for all the outputs of the run that read it. What they
// read is a row of CHUNKS chunks. A chunk is SRC_LANES x CHUNK elements, and lies wholly inside src
// or wholly outside. A patch is the ROWS rows at the taps along one more dim, and all its loads are
// in flight at once. The taps along any other dims are loops.
//
// With IS_FILLED, a chunk outside src holds FILL, which leaves a total as it is. Otherwise such a
// chunk is skipped.

#define TILE (LANES * RUN)
#define CHUNK_ELEMENTS (SRC_LANES * CHUNK)
#define WORDS(elements, bits) (((elements) * (bits) + 31) / 32)
#define CHUNK_WORDS WORDS(CHUNK_ELEMENTS, SRC_BITS)

// Hopper compares both halves of a word at once. Of the four lanes in a word of src, the upper two
// then have the lower two's bytes at the top of their totals' low halves.
#if COMPARES_CODES && SRC_BITS == 8 && CHUNK == 1 && LANES >= 4 && __CUDA_ARCH__ >= 900
#define IS_PAIRED 1
#else
#define IS_PAIRED 0
#endif

#if IS_INTEGER
#define multiply_add(a, b, c) ((a) * (b) + (c))
#else
#define multiply_add fma
#endif

// The larger value, or NaN if either is.
FUNCTION total_t maximum(total_t a, total_t b) {
#if IS_PAIRED && IS_SIGNED
  asm("max.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#elif IS_PAIRED
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#elif IS_SINGLE && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
#elif IS_INTEGER && defined(__OPENCL_C_VERSION__)
  // Intel's compiler crashes when it reassociates a few hundred maxima. This zero hides them.
  a = a > (b ^ (total_t)get_group_id(1)) ? a : b;
#else
  a = a > b || (!IS_INTEGER && a != a) ? a : b;
#endif
  return a;
}

#if HAS_BARE_INTEGERS
// Element e of a chunk of bare integers. To be compared, it need only be at the top of a word.
FUNCTION total_t integer_term(const u32* words, int e) {
  const int at = e * SRC_BITS % 32;
  const u32 word = words[e * SRC_BITS / 32], top = word << (32 - SRC_BITS - at);
  if (COMPARES_CODES) return (total_t)top;
#ifdef NATIVE_DOT
  if (SRC_BITS == 8 && IS_SIGNED) return dot_s8x4(word, 1 << at, 0);
#endif
  return IS_SIGNED ? (int)top >> (32 - SRC_BITS) : (int)(top >> (32 - SRC_BITS));
}
#endif

#define TINY 7.8886091e-31f  // This is 2^-100. A divisor below it is scaled by its inverse.

// x / divisor, by the reciprocal and one Newton step. The compiler then shares the reciprocal among
// a tile's elements, where IEEE division would find it again for each, and branch on its range.
FUNCTION float quotient(float x, float divisor) {
  const float gain = fabs(divisor) < TINY ? 1 / TINY : 1, reciprocal = 1 / (divisor * gain);
  const float estimate = x * gain * reciprocal;
  const float refined = fma(-fma(estimate, divisor * gain, -x * gain), reciprocal, estimate);
  return refined == refined ? refined : estimate;
}

// The output of the run whose tap reads the element at this place. It may be outside the run.
FUNCTION int reader(int place, int tap) {
  const int shift = tap * DILATION - BEFORE;
  if (IS_TRANSPOSED) return place * STRIDE + shift;
  return (place - shift) % STRIDE ? -1 : (place - shift) / STRIDE;
}

DEEP_KERNEL(windows)($parameters) {
  ENTER();
  index_t t = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (t >= $threads) return;
  $locate_tile

  total_t totals[TILE];
  index_t counts[RUN] = {0};  // The taps of each output that are inside src.
  UNROLL for (int e = 0; e < TILE; e++) totals[e] = IS_PAIRED ? (total_t)FILL : $identity;
  u32 flips[CHUNK_WORDS] = {0};  // The bits of a chunk that are inverted.
  $find_flips

  $for_each_patch {
    u32 patch[ROWS][CHUNKS][CHUNK_WORDS];
    UNROLL for (int row = 0; row < ROWS; row++) {
      $locate_row
      UNROLL for (int c = 0; c < CHUNKS; c++) {
        const int first = (FIRST_CHUNK + c) * CHUNK;
        u32* chunk = patch[row][c];
        UNROLL for (int w = 0; w < CHUNK_WORDS; w++) chunk[w] = FILL ^ flips[w];
        if ($is_chunk_inside) {
          UNROLL for (int w = 0; w < CHUNK_WORDS; w++) chunk[w] = 0;
          $load_chunk
        }
      }
    }

    UNROLL for (int row = 0; row < ROWS; row++) {
      $locate_row
      total_t factors[TAPS][LANES];
#if HAS_FACTORS
      UNROLL for (int tap = 0; tap < TAPS; tap++) {
        u32 weights[WORDS(LANES, WEIGHTS_BITS)] = {0};
        $load_weights
        UNROLL for (int e = 0; e < LANES; e++) factors[tap][e] = $factor;
      }
#endif

      UNROLL for (int c = 0; c < CHUNKS; c++) {
        const int first = (FIRST_CHUNK + c) * CHUNK;
        const bool is_inside = $is_chunk_inside;
        if (!is_inside && !IS_FILLED) continue;
        u32* chunk = patch[row][c];
        total_t terms[CHUNK_ELEMENTS];
        UNROLL for (int w = 0; w < CHUNK_WORDS; w++) chunk[w] ^= flips[w];
        UNROLL for (int e = 0; e < CHUNK_ELEMENTS; e++) terms[e] = $term;
        UNROLL for (int pair = 0; pair < CHUNK * TAPS; pair++) {
          const int place = pair / TAPS, tap = pair % TAPS, output = reader(first + place, tap);
          if (output < 0 || output >= RUN) continue;
          counts[output] += is_inside;
          UNROLL for (int lane = 0; lane < LANES; lane++) {
            const total_t total = totals[lane * RUN + output];
            const total_t term = terms[lane % SRC_LANES * CHUNK + place];
            totals[lane * RUN + output] = $add;
          }
        }
      }
    }
  }

#if IS_PAIRED
  UNROLL for (int e = 0; e < TILE; e++) {
    if (e / RUN % 4 < 2) totals[e] = (u32)totals[e + 2 * RUN] << 16;
  }
#endif
  real values[TILE];
  UNROLL for (int e = 0; e < TILE; e++) values[e] = (real)$total;
  { $finish }
  $store_tile
}
