// Each thread takes one box of a row of src to the row of dst that its index names.

KERNEL(scatter)($parameters) {
  ENTER();
  index_t t = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (t >= $threads) return;
  const index_t column = t % $boxes * BOX;
  t /= $boxes;
  $locate_row

  const u64 index = $index;
  real values[BOX];
  { $load_box }
  if (index >= $rows) return;
#if IN_ORDER
  for (index_t later = $own_row + 1; later < $count; later++)
    if ((u64)$later_index == index) return;
#endif
  const index_t row = (index_t)index;
#if STORES_VECTORS
  $store_box
#else
  // Two threads must not write one byte, so one launch stores low nibbles and another high ones.
  real x = values[0];
  $quantize
  if ($dst_offset % 2 == $nibble) STORE($dst_offset, $code);
#endif
}
