// Sets some 32-bit counters to zero.

KERNEL(clear)($parameters) {
  ENTER();
  const index_t i = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (i < $count) store_32($counters, i, 0);
}
