// A thread turns BOX pairs of a row, which are two boxes, or moves one box past the last pair.

KERNEL(rotary)($parameters) {
  ENTER();
  index_t t = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (t >= $threads) return;
  const index_t pair = t % $boxes * BOX;
  t /= $boxes;
  $locate_row

#if HAS_REST
  if (pair >= $pairs) {
    const index_t column = pair + $pairs;
    real values[BOX];
    { $load_box }
    { $store_box }
    return;
  }
#endif

#define COLUMN(side) (IS_INTERLEAVED ? 2 * pair + (side) * BOX : pair + (side) * $pairs)
  real both[2 * BOX], cosines[BOX] = {0}, sines[BOX] = {0};
  const u64 position = $position;
  UNROLL for (int side = 0; side < 2; side++) {
    const index_t column = COLUMN(side);
    real* values = both + side * BOX;
    $load_box
  }
  if (position < $positions) {
    const index_t table_row = (index_t)position;
    { real* values = cosines; $load_cos }
    { real* values = sines; $load_sin }
  }
  UNROLL for (int i = 0; i < BOX; i++) {
    const int first = IS_INTERLEAVED ? 2 * i : i, second = IS_INTERLEAVED ? first + 1 : first + BOX;
    const real a = both[first], b = both[second];
    both[first] = a * cosines[i] - b * sines[i];
    both[second] = b * cosines[i] + a * sines[i];
  }
  UNROLL for (int side = 0; side < 2; side++) {
    const index_t column = COLUMN(side);
    real* values = both + side * BOX;
    $store_box
  }
}
