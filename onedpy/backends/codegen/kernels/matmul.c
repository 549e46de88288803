// The matmul that takes every problem: operands are dequantised as they are read, whatever their
// layout. Each sum runs over K in order, so a row's bits depend on nothing but that row.

#define DEPTH 16            // of K, in shared memory at a time
#define SIDE 16             // threads along each side of a tile
#define EACH (TILE / SIDE)  // results along each side, for one thread

KERNEL(matmul)($parameters) {
  // The extra column keeps stores that run along K out of each other's banks.
  SHARED sum_t a[DEPTH][TILE + 1];
  SHARED sum_t b[DEPTH][TILE + 1];
  const int thread = THREAD_ID, tx = thread % SIDE, ty = thread / SIDE;

  index_t t = $first_block + BLOCK_ID;
  const index_t first_n = t % $column_tiles * TILE;
  t /= $column_tiles;
  index_t first_m = 0, end_m = 0;
#if HAS_EXPERTS
  // The grid has room for any split of the rows. Count tiles until this block's is reached.
  index_t b0 = 0;
  for (;; b0++, first_m = end_m) {
    if (b0 == $experts) return;
    end_m = expert_end($offsets, b0, first_m, $m);
    const index_t tiles = (end_m - first_m + TILE - 1) / TILE;
    if (t < tiles) break;
    t -= tiles;
  }
  first_m += t * TILE;
#else
  first_m = t % $row_tiles * TILE, end_m = $m;
  t /= $row_tiles;
  $locate_batch
#endif

  sum_t sums[EACH][EACH] = {{0}};
  for (index_t first_k = 0; first_k < $k; first_k += DEPTH) {
    // Neighbouring threads read along whichever dim is the closer-packed.
    for (int e = thread; e < TILE * DEPTH; e += THREADS) {
      const int row = SRC_ALONG_K ? e / DEPTH : e % TILE, step = SRC_ALONG_K ? e % DEPTH : e / TILE;
      const index_t m = first_m + row, k = first_k + step;
      a[step][row] = m < end_m && k < $k ? $src : 0;
    }
    for (int e = thread; e < TILE * DEPTH; e += THREADS) {
      const int column = WEIGHTS_ALONG_K ? e / DEPTH : e % TILE;
      const int step = WEIGHTS_ALONG_K ? e % DEPTH : e / TILE;
      const index_t n = first_n + column, k = first_k + step;
      b[step][column] = n < $n && k < $k ? $weights : 0;
    }
    BARRIER();
    for (int step = 0; step < DEPTH; step++) {
      UNROLL for (int i = 0; i < EACH; i++) {
        UNROLL for (int j = 0; j < EACH; j++) {
          sums[i][j] = MULTIPLY_ADD(a[step][ty + i * SIDE], b[step][tx + j * SIDE], sums[i][j]);
        }
      }
    }
    BARRIER();
  }

  // A copy that may leave the registers, so that a long epilogue is compiled only once.
  real results[EACH * EACH];
  UNROLL for (int e = 0; e < EACH * EACH; e++) results[e] = (real)sums[e / EACH][e % EACH];
#pragma unroll 1
  for (int e = 0; e < EACH * EACH; e++) {
    const index_t m = first_m + ty + e / EACH * SIDE, n = first_n + tx + e % EACH * SIDE;
    if (m < end_m && n < $n) {
      real x = results[e];
      $epilogue
      STORE($dst_offset, $code);
    }
  }
}
