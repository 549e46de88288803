// Attention on the ordinary arithmetic units. A block takes THREADS keys at a time. First each
// thread scores one key for all the block's rows, and then it sums some columns of the values.

KERNEL(attention)($parameters) {
  ENTER();
  SHARED real queries[ROWS][HEAD_SIZE], scores[ROWS][THREADS], weights[ROWS][THREADS];
  $locate_block
  const Keys keys = $keys;
  const int begin = first_key(keys, ROW(0) / $group), end = end_key(keys, ROW(ROWS) / $group);

  for (int r = 0; r < ROWS; r++) {
    LOCATE_ROW(r);
    for (index_t column = THREAD_ID; column < $head_size; column += THREADS)
      queries[r][column] = $query;
  }
  BARRIER();

  real maxima[ROWS], totals[ROWS] = {0}, sums[ROWS][COLUMNS] = {{0}};
  UNROLL for (int r = 0; r < ROWS; r++) maxima[r] = -F32_INFINITY;
  // Tiles start at multiples of THREADS, so that a row's sums do not depend on its neighbours.
  for (int first = (begin / THREADS + part) * THREADS; first < end; first += $parts * THREADS) {
    const int count = end - first < THREADS ? end - first : THREADS;
    const index_t key = first + (THREAD_ID < count ? THREAD_ID : 0);
    real products[ROWS] = {0};
#pragma unroll 4
    for (index_t column = 0; column < $head_size; column += BOX) {
      real values[BOX];
      $load_key
      UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int e = 0; e < BOX; e++)
          products[r] = fma(queries[r][column + e], values[e], products[r]);
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      LOCATE_ROW(r);
      const real product = products[r];
      scores[r][THREAD_ID] = sees(keys, query, key) ? $score : -F32_INFINITY;
    }
    BARRIER();

    UNROLL for (int r = 0; r < ROWS; r++) {
      real largest = maxima[r];
      for (int j = 0; j < count; j++) largest = fmax(largest, scores[r][j]);
      const real factor = exp(maxima[r] - shift_for(largest));
      weights[r][THREAD_ID] = exp(scores[r][THREAD_ID] - shift_for(largest));
      maxima[r] = largest, totals[r] *= factor;
      UNROLL for (int c = 0; c < COLUMNS; c++) sums[r][c] *= factor;
    }
    BARRIER();

    const int skipped = begin > first ? begin - first : 0;
#pragma unroll 8
    for (int j = skipped; j < count; j++) {
      const index_t key = first + j;
      UNROLL for (int r = 0; r < ROWS; r++) totals[r] += weights[r][j];
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        const index_t own = THREAD_ID + c * THREADS, column = own < $value_size ? own : 0;
        const real value = $value;
        UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] = fma(weights[r][j], value, sums[r][c]);
      }
    }
  }

  const index_t split = part;
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      const index_t column = THREAD_ID + c * THREADS;
      if (r < rows && column < $value_size) {
        LOCATE_ROW(r);
        const real largest = maxima[r], total = totals[r], sum = sums[r][c];
        $store_result
      }
    }
  }
}
