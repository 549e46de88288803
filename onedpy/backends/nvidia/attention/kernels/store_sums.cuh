// Divides a thread's `sums` by their rows' totals, and takes them through the epilogue to dst.
UNROLL for (int r = 0; r < 2; ++r) {
  const index_t query = tile.query + own_row + r * 8;
  const float total = across_lanes<1, 4>(softmax.total[r], Plus());
  if (query >= $queries) continue;
  const float largest = softmax.largest[r] * $exponent_scale;
  const float reciprocal = total == 0 ? 0 : 1 / (total + $sink_weight);
  UNROLL for (int i = 2 * r; i < SUMS; i += 4) {
    const index_t column = i / 4 * 8 + own_column;
    float values[2] = {sums[i] * reciprocal, sums[i + 1] * reciprocal};
    if (column < VALUE_SIZE) {
      $store_box
    }
  }
}
