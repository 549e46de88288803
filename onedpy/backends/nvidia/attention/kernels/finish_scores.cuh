// Turns the products for the keys from `first` on into `scores`, and hides those that are not seen.
// All of the warp's queries see the keys from `first_seen` up to `end_seen`.
UNROLL for (int i = 0; !FOLDS_SCALE && i < SCORES; ++i) {
  const index_t query = min(tile.query + own_row + i / 2 % 2 * 8, int($queries) - 1);
  const index_t key = min(first + i / 4 * 8 + own_column + i % 2, int($capacity) - 1);
  const float product = scores[i];
  scores[i] = $score;
}
if (first < first_seen || first + BLOCK_N > end_seen) {
  UNROLL for (int i = 0; i < SCORES; ++i) {
    const int query = tile.query + own_row + i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
    const int from = first_key(tile.keys, query) - first - own_column;
    const int to = end_key(tile.keys, query) - first - own_column;
    if ((HAS_WINDOW && column < from) || column >= to) scores[i] = -F32_INFINITY;
  }
}
