// The matmul for experts with many rows, on the ordinary arithmetic units.
//
// A block reads TILE_K of its rows and columns in vectors, dequantises them once into shared
// memory, and multiplies them there while the next vectors are in flight. Each sum runs over K in
// order, as in matmul.c, so a row's bits depend on neither the tile nor the other rows.

// A cell is one value, or four 8-bit integers that are neighbours along K.
#define CELLS (TILE_K / PER_CELL)
#define PITCH (CELLS / 4 + 1)  // A quad of padding keeps neighbouring lines in different banks.
#define STAGED_QUADS ((TILE_M + TILE_N) * PITCH)
#define SUM_QUADS (TILE_M * TILE_N / 4)

// A thread has OWN_M neighbouring rows, and every ACROSS-th column. The threads of a wavefront
// share few rows, so whole wavefronts have nothing to multiply past the end of an expert.
#define OWN_M 8
#define ACROSS (THREADS / (TILE_M / OWN_M))
#define OWN_N (TILE_N / ACROSS)

// A thread stages patches: runs of SRC_DEPTH in a row of src, and DEPTH by COLUMNS weights.
// Neighbouring threads have neighbouring patches along K.
#define SRC_PATCHES (TILE_M * TILE_K / SRC_DEPTH / THREADS)
#define PATCHES (TILE_N * TILE_K / (DEPTH * COLUMNS) / THREADS)
#define PATCH_K(i, depth) ((i * THREADS + thread) % (TILE_K / depth) * depth)
#define PATCH_LINE(i, depth) ((i * THREADS + thread) / (TILE_K / depth))
#define VECTOR (COLUMNS > 1 ? COLUMNS : DEPTH)
#define WORDS(bits) ((bits + 31) / 32)

typedef struct __attribute__((aligned(16))) {
  sum_t cells[4];
} Quad;

typedef struct {
  u32 words[WORDS(SRC_DEPTH * SRC_BITS)];
  sum_t scale, zero;
} SrcPatch;

typedef struct {
  u32 words[WORDS(DEPTH * COLUMNS * BITS)];
  sum_t scales[COLUMNS], zeros[COLUMNS];
} Patch;

// Stores a run of values from K = `first` on in a line of shared memory, or zeros past K's end.
FUNCTION void stage(SHARED_POINTER Quad* line, index_t first, const sum_t* values, int length,
                    bool is_within_k) {
  SHARED_POINTER sum_t* cells = (SHARED_POINTER sum_t*)line + first / PER_CELL;
  UNROLL for (int i = 0; i < length / PER_CELL; i++) {
#if PER_CELL == 4
    u32 cell = 0;
    UNROLL for (int j = 0; j < 4; j++) put_bits(&cell, 8 * j, 8, values[4 * i + j] & 0xff);
#else
    const sum_t cell = values[i];
#endif
    cells[i] = is_within_k ? (sum_t)cell : 0;
  }
}

DEEP_KERNEL(tiled)($parameters) {
  ENTER();
  SHARED Quad buffer[STAGED_QUADS > SUM_QUADS ? STAGED_QUADS : SUM_QUADS];
  SHARED_POINTER Quad *a = buffer, *b = buffer + TILE_M * PITCH;
  const index_t thread = THREAD_ID, own_m = thread / ACROSS * OWN_M, own_n = thread % ACROSS;

  $locate_tile

  sum_t sums[OWN_M][OWN_N] = {{0}};
  for (index_t next_k = 0;; next_k += TILE_K) {
    // A patch past the end of a dim is clamped to the last one, so that no load needs a branch.
    SrcPatch runs[SRC_PATCHES] = {{{0}}};
    UNROLL for (int i = 0; i < SRC_PATCHES; i++) {
      const index_t m = lesser(first_m + PATCH_LINE(i, SRC_DEPTH), end_m - 1);
      const index_t k = lesser(next_k + PATCH_K(i, SRC_DEPTH), $k - SRC_DEPTH);
      load_vector(runs[i].words, 0, SRC_DEPTH * SRC_BITS, $src_data, $src_offset / SRC_DEPTH);
      runs[i].scale = $src_scale, runs[i].zero = $src_zero;
    }
    Patch patches[PATCHES] = {{{0}}};
    UNROLL for (int i = 0; i < PATCHES; i++) {
      const index_t patch_n = lesser(first_n + PATCH_LINE(i, DEPTH) * COLUMNS, $n - COLUMNS);
      const index_t patch_k = lesser(next_k + PATCH_K(i, DEPTH), $k - DEPTH);
      UNROLL for (int j = 0; j < DEPTH * COLUMNS / VECTOR; j++) {
        const index_t k = patch_k + j, n = patch_n;
        load_vector(patches[i].words, j * VECTOR * BITS, VECTOR * BITS, $data, $offset / VECTOR);
      }
      UNROLL for (int j = 0; j < COLUMNS; j++) {
        const index_t k = patch_k, n = patch_n + j;
        patches[i].scales[j] = $scale, patches[i].zeros[j] = $zero;
      }
    }

    if (next_k > 0 && first_m + own_m < end_m) {
#pragma unroll 1  // Unrolling would cost more registers than it saves instructions.
      for (int quad = 0; quad < CELLS / 4; quad++) {
        Quad columns[OWN_N];
        UNROLL for (int j = 0; j < OWN_N; j++) columns[j] = b[(own_n + j * ACROSS) * PITCH + quad];
        UNROLL for (int i = 0; i < OWN_M; i++) {
          const Quad row = a[(own_m + i) * PITCH + quad];
          UNROLL for (int e = 0; e < 4 * OWN_N; e++) {
            const int cell = e / OWN_N, j = e % OWN_N;
            sums[i][j] = ACCUMULATE(row.cells[cell], columns[j].cells[cell], sums[i][j]);
          }
        }
      }
    }
    BARRIER();
    if (next_k >= $k) break;

    UNROLL for (int i = 0; i < SRC_PATCHES; i++) {
      sum_t values[SRC_DEPTH];
      UNROLL for (int k = 0; k < SRC_DEPTH; k++) {
        const u32 code = (u32)get_bits(runs[i].words, k * SRC_BITS, SRC_BITS);
        values[k] = ((sum_t)SRC_DECODE(code) - runs[i].zero) * runs[i].scale;
      }
      const index_t k = PATCH_K(i, SRC_DEPTH);
      stage(a + PATCH_LINE(i, SRC_DEPTH) * PITCH, k, values, SRC_DEPTH, next_k + k < $k);
    }
    UNROLL for (int e = 0; e < PATCHES * COLUMNS; e++) {
      const int i = e / COLUMNS, j = e % COLUMNS;
      sum_t values[DEPTH];
      UNROLL for (int k = 0; k < DEPTH; k++) {
        const u32 code = (u32)get_bits(patches[i].words, (k * COLUMNS + j) * BITS, BITS);
        values[k] = ((sum_t)DECODE(code) - patches[i].zeros[j]) * patches[i].scales[j];
      }
      const index_t k = PATCH_K(i, DEPTH);
      stage(b + (PATCH_LINE(i, DEPTH) * COLUMNS + j) * PITCH, k, values, DEPTH, next_k + k < $k);
    }
    BARRIER();
  }

  // The sums pass through shared memory, so that the epilogue is compiled once, and each thread
  // has one column, whose operands it loads once.
  SHARED_POINTER sum_t* tile = (SHARED_POINTER sum_t*)buffer;
  UNROLL for (int e = 0; e < OWN_M * OWN_N; e++) {
    const int i = e / OWN_N, j = e % OWN_N;
    tile[(own_m + i) * TILE_N + own_n + j * ACROSS] = sums[i][j];
  }
  BARRIER();
  const index_t n = first_n + thread;
  if (n >= $n) return;
  for (index_t m = first_m; m < lesser(first_m + TILE_M, end_m); m++) {
    real x = (real)tile[(m - first_m) * TILE_N + thread];
    $epilogue
    STORE($dst_offset, $code);
  }
}
