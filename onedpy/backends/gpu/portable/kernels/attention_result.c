// This part of an attention kernel stores one element, from the `largest` score of some keys, the
// `total` of their weights relative to it, and the weighted `sum` of their values.

#if STORES_PARTS
$store_sum
if (column == 0) {
  $store_largest
  $store_total
}
#else
real x = total == 0 ? 0 : sum / (total + $sink_weight);
$epilogue
$store
#endif
