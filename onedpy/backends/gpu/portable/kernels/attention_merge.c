// Each thread finishes one element of attention whose keys were split, adding the splits in order.

KERNEL(attention_merge)($parameters) {
  ENTER();
  index_t t = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (t >= $elements) return;
  $locate_element

  real largest = -F32_INFINITY, total = 0, sum = 0;
#pragma unroll 8
  for (index_t split = 0; split < $splits; split++) largest = fmax(largest, $split_largest);
#pragma unroll 8
  for (index_t split = 0; split < $splits; split++) {
    const real factor = exp($split_largest - shift_for(largest));
    total = fma($split_total, factor, total), sum = fma($split_sum, factor, sum);
  }
  $store_result
}
