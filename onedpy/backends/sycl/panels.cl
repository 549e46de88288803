// A matmul for CPU devices, where a block runs on one core and its threads are the lanes of one
// vector. It packs a slab of weights to stay in L2 and a strip of src to stay in L1, dequantising
// both, and multiplies them with ROWS x VECTORS accumulators in registers.
//
// Its speed rests on the vectoriser seeing which values are alike in all lanes, and which addresses
// are consecutive. So loop bounds never depend on the lane, indices are 64 bits wide, and the
// built-in min, whose result it takes to vary, is not used.

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define PANEL (VECTORS * THREADS)  // columns that are in registers at once
#define FOR_EACH_ACCUMULATOR \
  UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < VECTORS; v++)

__attribute__((intel_reqd_sub_group_size(THREADS)))
KERNEL(panels)($parameters) {
  SHARED factor_t strip[ROWS][DEPTH];
  SHARED factor_t slab[TILE_N / PANEL][DEPTH][PANEL];
  SHARED sum_t sums[TILE_M][TILE_N];
  const index_t lane = get_local_id(0);

  $locate_tile
  const int rows = LESSER(TILE_M, end_m - first_m), columns = LESSER(TILE_N, $n - first_n);
  const int panels = (columns + PANEL - 1) / PANEL;

  for (index_t first_k = 0; first_k < $k; first_k += DEPTH) {
    const int depth = LESSER(DEPTH, $k - first_k);

#if WEIGHTS_ALONG_K
    BARRIER();
    for (int column = 0; column < panels * PANEL; column++) {
      for (int step = 0; step < depth; step += THREADS) {
        const index_t k = first_k + step + lane, n = first_n + column;
        slab[column / PANEL][step + lane][column % PANEL] = k < $k && n < $n ? $weights : 0;
      }
    }
#else
    for (int step = 0; step < depth; step++) {
      for (int column = 0; column < panels * PANEL; column += THREADS) {
        const index_t k = first_k + step, n = first_n + column + lane;
        slab[column / PANEL][step][column % PANEL + lane] = n < $n ? $weights : 0;
      }
    }
#endif

    for (int top = 0; top < rows; top += ROWS) {
      BARRIER();
      for (int row = 0; row < ROWS; row++) {
        for (int step = 0; step < depth; step += THREADS) {
          const index_t m = first_m + top + row, k = first_k + step + lane;
          strip[row][step + lane] = m < end_m && k < $k ? $src : 0;
        }
      }
      BARRIER();

      for (int panel = 0; panel < panels; panel++) {
        factor_t partial[ROWS][VECTORS];
        FOR_EACH_ACCUMULATOR partial[i][v] = 0;
        for (int step = 0; step < depth; step++) {
          FOR_EACH_ACCUMULATOR {
            const factor_t weight = slab[panel][step][v * THREADS + lane];
            partial[i][v] = ACCUMULATE(strip[i][step], weight, partial[i][v]);
          }
        }
        FOR_EACH_ACCUMULATOR {
          SHARED sum_t* sum = &sums[top + i][panel * PANEL + v * THREADS + lane];
          *sum = (first_k ? *sum : 0) + (sum_t)partial[i][v];
        }
      }
    }
  }

  for (int row = 0; row < rows; row++) {
    for (int column = 0; column < columns; column += THREADS) {
      const index_t m = first_m + row, n = first_n + column + lane;
      if (n < $n) {
        real x = (real)sums[row][column + lane];
        $epilogue
        STORE($dst_offset, $code);
      }
    }
  }
}
