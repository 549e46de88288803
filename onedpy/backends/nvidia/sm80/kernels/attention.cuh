// Attention for many queries, on mma.sync fed by cp.async, in the manner of FlashAttention-2.
//
// Each of a block's four warps has 16 queries. Keys and values have one buffer each, which leaves
// room for several blocks on any card: a tile's values arrive while its scores are computed, and
// the next tile's keys while its sums are.

constexpr int WARP_M = 16;
static_assert(BLOCK_M * WARP_SIZE == WARP_M * THREADS, "each warp has one fragment of queries");
constexpr int HEAD_STEPS = (HEAD_SIZE + MMA_K - 1) / MMA_K;
constexpr int VALUE_STEPS = (VALUE_SIZE + MMA_K - 1) / MMA_K, SUMS = VALUE_STEPS * MMA_K / 2;
constexpr int CHUNK_COLUMNS = CHUNK_BYTES / 2, ATOM_CHUNKS = SWIZZLE_BYTES / CHUNK_BYTES;
// Larger heads leave no registers for the queries, which are then read again for each tile.
constexpr bool HOLDS_QUERIES = HEAD_SIZE <= 128 && VALUE_SIZE <= 128;

// A buffer in shared memory for ROWS heads of SIZE elements, in swizzle atoms.
template <int ROWS, int SIZE> struct Buffer {
  u32 base;

  METHOD u32 address(u32 row, u32 chunk) const {
    return base + (chunk / ATOM_CHUNKS * ROWS + row) * SWIZZLE_BYTES +
           (chunk % ATOM_CHUNKS ^ row % 8) * CHUNK_BYTES;
  }

  // Starts to copy the rows from `first` on. Those from `end` on may hold anything, and become 0.
  template <class Locate> METHOD void fill(int first, int end, Locate locate) const {
    UNROLL for (int atom = 0; atom * ATOM_COLUMNS < SIZE; ++atom) {
      const int chunk = atom * ATOM_CHUNKS + threadIdx.x % ATOM_CHUNKS;
      const int bytes = saturate_int(2 * SIZE - chunk * CHUNK_BYTES, 0, CHUNK_BYTES);
      UNROLL for (int i = 0; i < ROWS; i += THREADS / ATOM_CHUNKS) {
        const int row = i + threadIdx.x / ATOM_CHUNKS;
        const u8* from = locate(first + row, chunk * CHUNK_COLUMNS);
        const bool is_inside = first + row < end && bytes > 0;
        if (SIZE % CHUNK_COLUMNS) copy_async(address(row, chunk), from, is_inside ? bytes : 0);
        else copy_async_if(is_inside, address(row, chunk), from);
      }
    }
  }
};

// Returns once every thread's copies have landed, and has finished with the other buffer.
FUNCTION void await_buffer() {
  wait_for_copies();
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_prefill($parameters) {
  extern __shared__ __align__(1024) u8 shared[];
  const Buffer<BLOCK_M, HEAD_SIZE> query_buffer{address_of(shared)};
  const Buffer<BLOCK_N, HEAD_SIZE> key_buffer{query_buffer.base + QUERY_BYTES};
  const Buffer<BLOCK_N, VALUE_SIZE> value_buffer{key_buffer.base + KEY_BYTES};
  const u32 warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  const int own_column = lane % 4 * 2, own_row = warp * WARP_M + lane / 4;
  await_previous_grid();

  $define_find_tile

  Tile tile;
  for (index_t round = 0; find_tile(round, tile); ++round) {
    const index_t batch = tile.batch, head = tile.head, kv_head = head / $group;
    const auto fill_keys = [&](int first) {
      key_buffer.fill(first, tile.keys.length,
                      [&](index_t key, index_t column) { return $key_address; });
    };
    query_buffer.fill(tile.query, $queries,
                      [&](index_t query, index_t column) { return $query_address; });
    fill_keys(tile.first_key);

    float sums[SUMS] = {};
    u32 own_queries[HEAD_STEPS][4];
    Softmax softmax{$exponent_scale * LOG2_E};
    const int first_query = tile.query + warp * WARP_M;
    const int first_seen = first_key(tile.keys, first_query + WARP_M - 1);
    const int end_seen = end_key(tile.keys, first_query);
    const auto load_queries = [&](int step) {
      const u32 row = warp * WARP_M + lane % 16;
      ldmatrix_x4(own_queries[step], query_buffer.address(row, 2 * step + lane / 16));
    };
    await_buffer();
    UNROLL for (int step = 0; HOLDS_QUERIES && step < HEAD_STEPS; ++step) load_queries(step);

#pragma unroll 1
    for (int first = tile.first_key; first < tile.end_key; first += BLOCK_N) {
      value_buffer.fill(first, tile.keys.length,
                        [&](index_t key, index_t column) { return $value_address; });
      float scores[SCORES] = {};
      UNROLL for (int step = 0; step < HEAD_STEPS; ++step) {
        if (!HOLDS_QUERIES) load_queries(step);
        const u32(&a)[4] = own_queries[step];
        UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
          u32 b[4];
          const u32 row = key + lane % 8 + lane / 16 * 8;
          ldmatrix_x4(b, key_buffer.address(row, 2 * step + lane / 8 % 2));
          mma_halves(scores + key / 2, a, b[0], b[1]);
          mma_halves(scores + key / 2 + 4, a, b[2], b[3]);
        }
      }
      await_buffer();
      if (first + BLOCK_N < tile.end_key) fill_keys(first + BLOCK_N);

      $finish_scores
      softmax.update(scores);
      u32 weights[BLOCK_N / MMA_K][4];
      round_weights(weights, scores);
      UNROLL for (int i = 0; i < SUMS; ++i) sums[i] *= softmax.factor[i / 2 % 2];
      UNROLL for (int key = 0; key < BLOCK_N; key += MMA_K) {
        const u32(&a)[4] = weights[key / MMA_K];
        UNROLL for (int step = 0; step < VALUE_STEPS; ++step) {
          u32 b[4];
          ldmatrix_x4_transposed(b, value_buffer.address(key + lane % 16, 2 * step + lane / 16));
          mma_halves(sums + 8 * step, a, b[0], b[1]);
          mma_halves(sums + 8 * step + 4, a, b[2], b[3]);
        }
      }
      await_buffer();
    }

    $store_sums
  }
}
