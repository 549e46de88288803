// Each thread computes one box of a row of dst, as the weighted sum of the rows that it names.

#if IN_FLIGHT > 1
DEEP_KERNEL(gather)
#else
KERNEL(gather)
#endif
($parameters) {
  ENTER();
  const index_t t = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (t >= $threads) return;
  const index_t i = t / $boxes, column = $box_start;

#if IS_COPY
  const index_t j = 0;
  const u64 index = $index;
  real values[BOX] = {0};
  if (index < $rows) {
    const index_t row = (index_t)index;
    $load_box
    $store_box
    return;
  }
#else
  real sums[BOX] = {0};
#pragma unroll 1
  for (index_t first = 0; first < $terms; first += IN_FLIGHT) {
    u64 indices[IN_FLIGHT];
    UNROLL for (int step = 0; step < IN_FLIGHT; step++) {
      const index_t j = first + step < $terms ? first + step : first;
      indices[step] = $index;
    }
    // A term that adds nothing reads row 0: with no branch among them, loads are in flight at once.
    UNROLL for (int step = 0; step < IN_FLIGHT; step++) {
      const bool counts = first + step < $terms && indices[step] < $rows;
      const index_t j = first + step < $terms ? first + step : first;
      const index_t row = counts ? (index_t)indices[step] : 0;
      const real factor = $factor;
      real values[BOX];
      $load_box
      UNROLL for (int e = 0; e < BOX; e++) {
        const real sum = sums[e] + values[e] * factor;
        sums[e] = counts ? sum : sums[e];
      }
    }
  }
  real* values = sums;
#endif
  $store_box
}
