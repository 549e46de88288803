// THREADS_PER_GROUP threads share a row. Each keeps the best of its own elements that are left, and
// the group takes the best of those k times. Only the thread that won has to look again: among its
// CACHED keys in registers if the row is short, and otherwise in memory.
//
// A group searches `count` *places*, which are a part of the row, or the columns that an earlier
// launch found in its parts. Of equal values, the one at the earlier place has the earlier column.

// Values are compared by unsigned keys, which give NaN the last place and both zeros the same one.
#if IS_INTEGER
typedef u64 order_t;
FUNCTION order_t key_of(real x) { return (u64)x ^ (u64)1 << 63; }
#else
#if KEY_BITS == 32
typedef u32 order_t;
#define BITS_OF as_uint
#else
typedef u64 order_t;
#define BITS_OF as_ulong
#endif
FUNCTION order_t key_of(real x) {
  const order_t sign = (order_t)1 << (KEY_BITS - 1), bits = BITS_OF(x);
  return x != x ? ~(order_t)0 : x < 0 ? ~bits : bits | sign;
}
#endif
#define NO_KEY 0  // Every value has a larger key.

#define LARGER(a, b) ((a) > (b) ? (a) : (b))
DEFINE_REDUCTION(largest_key, order_t, LARGER, THREADS_PER_GROUP)
DEFINE_REDUCTION(largest_word, u32, LARGER, THREADS_PER_GROUP)
DEFINE_REDUCTION(group_sum, real, PLUS, THREADS_PER_GROUP)

#if defined(WARP_MAX) && THREADS_PER_GROUP == WAVE
#define largest_word(value, partial) WARP_MAX(value)
#if KEY_BITS == 32
#define largest_key largest_word
#endif
#endif

#define COLUMN_AT(place) ((index_t)($column_at_place))

KERNEL(top_k)($parameters) {
  ENTER();
  SHARED order_t keys[THREADS];
  SHARED u32 words[THREADS];
  SHARED real partial[THREADS];
  const u32 lane = THREAD_ID % THREADS_PER_GROUP;
  index_t t = ($first_block + BLOCK_ID) * GROUPS_PER_BLOCK + THREAD_ID / THREADS_PER_GROUP;
  const bool has_row = t < $groups;
  if (!has_row) t = $groups - 1;  // Such a thread must still take part in the block's barriers.
  const index_t part = t % $parts, shortest = $searched / $parts, longer = $searched % $parts;
  const index_t begin = part * shortest + (part < longer ? part : longer);
  const index_t count = shortest + (part < longer);
  t /= $parts;
  $locate_row

#if CACHED
  order_t cached[CACHED];
  UNROLL for (int i = 0; i < CACHED; i++) {
    const index_t own = lane + i * THREADS_PER_GROUP, column = COLUMN_AT(own < count ? own : 0);
    const order_t key = key_of($src);
    cached[i] = own < count ? key : NO_KEY;
  }
#endif
  order_t own_key = NO_KEY, best_key = NO_KEY;
  u32 own_place = 0, best_place = 0, first_place = 0, last_result = 0;
#pragma unroll 1
  for (index_t rank = 0; rank < $k; rank++) {
#if CACHED
    own_key = NO_KEY;
    UNROLL for (int i = 0; i < CACHED; i++) {
      const u32 place = lane + i * THREADS_PER_GROUP;
      if (rank && place == best_place) cached[i] = NO_KEY;
      if (cached[i] > own_key) own_key = cached[i], own_place = place;
    }
#else
    if (rank == 0 || best_place % THREADS_PER_GROUP == lane) {
      own_key = NO_KEY;
#pragma unroll 4
      for (index_t place = lane; place < count; place += THREADS_PER_GROUP) {
        const index_t column = COLUMN_AT(place);
        const order_t key = key_of($src);
        const bool is_left = !rank || key < best_key || (key == best_key && place > best_place);
        if (is_left && key > own_key) own_key = key, own_place = place;
      }
    }
#endif
    best_key = largest_key(own_key, keys);
    best_place = ~largest_word(own_key == best_key ? ~own_place : 0, words);
    if (rank == 0) first_place = best_place;
    if (rank % THREADS_PER_GROUP == lane) {
      last_result = COLUMN_AT(best_place);
      if (has_row) $store_index
    }
  }
  if (!STORES_VALUES) return;

// A thread finishes the ranks whose indices it stored, and has the last of those in a register.
#define EACH_RESULT for (index_t rank = lane; has_row && rank < $k; rank += THREADS_PER_GROUP)
#define RESULT_COLUMN (rank + THREADS_PER_GROUP < $k ? (index_t)$index : last_result)
#if SOFTMAX_OF_ALL || SOFTMAX_OF_TOP
  const index_t column = COLUMN_AT(first_place);
  const real largest = $src;
  real total = 0;
#if SOFTMAX_OF_ALL
  for (index_t column = lane; column < $length; column += THREADS_PER_GROUP)
    total += exp($src - largest);
#else
#pragma unroll 1
  EACH_RESULT {
    const index_t column = RESULT_COLUMN;
    total += exp($src - largest);
  }
#endif
  total = group_sum(total, partial);
#endif
#pragma unroll 1
  EACH_RESULT {
    const index_t column = RESULT_COLUMN;
    real x = $src;
#if SOFTMAX_OF_ALL || SOFTMAX_OF_TOP
    x = exp(x - largest) / total;
#endif
    $epilogue
    $store
  }
}
