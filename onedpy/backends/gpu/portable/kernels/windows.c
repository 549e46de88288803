// Pooling, LRN, resampling and direct convolution: each output is a total over its taps in src.
//
// A thread owns a tile of LANES x RUN outputs. The lanes lie side by side along a dim in which they
// have the same taps. The run lies along a dim in which a window slides. That window is unrolled,
// so an element is loaded and decoded once for all the outputs of the run that read it. The taps
// along the other dims are loops, and each turn of those loads a row of CHUNKS chunks. A chunk is
// SRC_LANES x CHUNK elements, and lies wholly inside src or wholly outside.

#define TILE (LANES * RUN)
#define CHUNK_ELEMENTS (SRC_LANES * CHUNK)
#define WORDS(elements, bits) (((elements) * (bits) + 31) / 32)
#define CHUNK_WORDS WORDS(CHUNK_ELEMENTS, SRC_BITS)

#if IS_INTEGER
#define multiply_add(a, b, c) ((a) * (b) + (c))
#define maximum(a, b) ((a) > (b) ? (a) : (b))
#else
#define multiply_add fma
FUNCTION total_t maximum(total_t a, total_t b) {
#if IS_SINGLE && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
#endif

#if HAS_BARE_INTEGERS
// Element e of a chunk of bare integers. To be compared, it need only be moved to the top of a word.
FUNCTION total_t integer_term(const u32* words, int e) {
  const int at = e * SRC_BITS % 32;
  const u32 word = words[e * SRC_BITS / 32], top = word << (32 - SRC_BITS - at);
  if (SELECTS) return (total_t)top;
#ifdef NATIVE_DOT
  if (SRC_BITS == 8 && IS_SIGNED) return dot_s8x4(word, 1 << at, 0);
#endif
  return IS_SIGNED ? (int)top >> (32 - SRC_BITS) : (int)(top >> (32 - SRC_BITS));
}
#endif

// The output of the run whose tap reads the element at this place. It may be outside the run.
FUNCTION int reader(int place, int tap) {
  const int shift = tap * DILATION - BEFORE;
  if (IS_TRANSPOSED) return place * STRIDE + shift;
  return (place - shift) % STRIDE ? -1 : (place - shift) / STRIDE;
}

KERNEL(windows)($parameters) {
  ENTER();
  index_t t = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (t >= $threads) return;
  $locate_tile

  total_t totals[TILE];
  index_t counts[RUN] = {0};  // The taps of each output that are inside src.
  UNROLL for (int e = 0; e < TILE; e++) totals[e] = $identity;
  u32 flips[CHUNK_WORDS] = {0};  // The bits of a chunk that are inverted.
  $find_flips

  $for_each_row {
    u32 chunks[CHUNKS][CHUNK_WORDS];
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      const int first = (FIRST_CHUNK + c) * CHUNK;
      UNROLL for (int w = 0; w < CHUNK_WORDS; w++) chunks[c][w] = 0;
      if ($is_chunk_inside) {
        $load_chunk
      } else {
        UNROLL for (int w = 0; w < CHUNK_WORDS; w++) chunks[c][w] = FILL ^ flips[w];
      }
    }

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
      if (!is_inside && !HAS_BARE_INTEGERS) continue;  // Their FILL leaves a total as it is.
      total_t terms[CHUNK_ELEMENTS];
      UNROLL for (int w = 0; w < CHUNK_WORDS; w++) chunks[c][w] ^= flips[w];
      UNROLL for (int e = 0; e < CHUNK_ELEMENTS; e++) terms[e] = $term;
      UNROLL for (int j = 0; j < CHUNK; j++) {
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
          const int output = reader(first + j, tap);
          if (output < 0 || output >= RUN) continue;
          counts[output] += is_inside;
          UNROLL for (int lane = 0; lane < LANES; lane++) {
            const total_t total = totals[lane * RUN + output];
            const total_t term = terms[lane % SRC_LANES * CHUNK + j];
            totals[lane * RUN + output] = $add;
          }
        }
      }
    }
  }

  real values[TILE];
  UNROLL for (int e = 0; e < TILE; e++) values[e] = (real)$total;
  { $finish }
  $store_tile
}
