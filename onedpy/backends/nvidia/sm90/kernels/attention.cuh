// Attention for many queries, on wgmma fed by TMA, in the manner of FlashAttention-3.
//
// A persistent block has one producer warp, and two consumer warpgroups with 64 queries each. A
// consumer computes the softmax of one tile of keys while the matrix units multiply the last tile's
// weights by its values. The two consumers take turns to issue, so that one's softmax also overlaps
// the other's products.

constexpr int WARPGROUP_M = BLOCK_M / WARPGROUPS, STAGES = 2;
constexpr int SUMS = VALUE_ATOMS * ATOM_COLUMNS / 2;
constexpr int CONSUMER_WARPS = WARPGROUPS * WARPGROUP_SIZE / WARP_SIZE;
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

struct TensorMaps {
  TensorMap query, key, value;
};

// A ring of DEPTH buffers in shared memory, each with a full and an empty barrier.
template <int DEPTH, int BYTES> struct Ring {
  u32 buffers, barriers;
  u32 turn = 0;

  METHOD u32 buffer() const { return buffers + turn % DEPTH * BYTES; }
  METHOD u32 full() const { return barriers + turn % DEPTH * 16; }
  METHOD u32 parity() const { return turn / DEPTH % 2; }

  METHOD void init() const {
    UNROLL for (int i = 0; i < DEPTH; ++i)
      barrier_init(barriers + i * 16, 1), barrier_init(barriers + i * 16 + 8, CONSUMER_WARPS);
  }
  METHOD void producer_acquire() const { barrier_wait(full() + 8, parity() ^ 1); }
  METHOD void consumer_wait() const { barrier_wait(full(), parity()); }
  METHOD void consumer_release() {
    if (threadIdx.x % WARP_SIZE == 0) barrier_arrive(full() + 8);
    ++turn;
  }

  // Loads the buffer's rows, from `row` on, one swizzle atom at a time.
  template <int ATOMS>
  METHOD void load(u32 barrier, const TensorMap& map, int row, int plane) const {
    if (!elect_one()) return;
    barrier_arrive_expect_tx(barrier, BYTES);
    UNROLL for (int atom = 0; atom < ATOMS; ++atom)
      tma_load(buffer() + atom * (BYTES / ATOMS), barrier, map, atom * SWIZZLE_BYTES, row, plane);
  }
};

// Waits for this warpgroup's turn at the matrix units, or gives the other warpgroup its turn.
constexpr int FIRST_TURN_BARRIER = WARPGROUPS + 2;
FUNCTION void await_turn(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(FIRST_TURN_BARRIER + warpgroup), "n"(2 * WARPGROUP_SIZE));
}
FUNCTION void pass_turn(int warpgroup) {
  asm volatile("bar.arrive %0, %1;" ::"r"(FIRST_TURN_BARRIER + 1 - warpgroup),
               "n"(2 * WARPGROUP_SIZE));
}

FUNCTION void issue_scores(float (&scores)[SCORES], u32 queries, u32 keys) {
  const auto a = GmmaDescriptor::at(queries), b = GmmaDescriptor::at(keys);
  warpgroup_arrive();
  UNROLL for (int column = 0; column < HEAD_SIZE; column += MMA_K) {
    const int atom = column / ATOM_COLUMNS, within = column % ATOM_COLUMNS * 2;
    score_mma(scores, a + (atom * BLOCK_M * SWIZZLE_BYTES + within),
              b + (atom * KEY_ATOM_BYTES + within), column > 0);
  }
  warpgroup_commit_batch();
}

FUNCTION void issue_sums(float (&sums)[SUMS], u32 (&weights)[BLOCK_N / MMA_K][4], u32 values) {
  const auto b = GmmaDescriptor::at(values).with_atom_stride(KEY_ATOM_BYTES);
  fence_operand(sums), fence_operand(weights);
  warpgroup_arrive();
  UNROLL for (int i = 0; i < BLOCK_N / MMA_K; ++i)
    sum_mma(sums, weights[i], b + i * MMA_K * SWIZZLE_BYTES, true);
  warpgroup_commit_batch();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_prefill(const __grid_constant__ TensorMaps maps, $parameters) {
  extern __shared__ __align__(1024) u8 shared[];
  const u32 base = __cvta_generic_to_shared(shared);
  const u32 barriers = base + QUERY_BYTES + STAGES * (KEY_BYTES + VALUE_BYTES);
  Ring<1, QUERY_BYTES> query_ring{base, barriers};
  Ring<STAGES, KEY_BYTES> key_ring{base + QUERY_BYTES, barriers + 16};
  Ring<STAGES, VALUE_BYTES> value_ring{key_ring.buffers + STAGES * KEY_BYTES,
                                       key_ring.barriers + STAGES * 16};
  const u32 landed = value_ring.barriers + STAGES * 16;
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / WARPGROUP_SIZE, 0);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(maps.query), prefetch_tensor_map(maps.key), prefetch_tensor_map(maps.value);
    query_ring.init(), key_ring.init(), value_ring.init(), barrier_init(landed, 1);
    fence_barrier_init();
  }
  __syncthreads();
  await_previous_grid();

  $define_find_tile

  Tile tile;
  if (warpgroup == WARPGROUPS) {
    warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (threadIdx.x >= WARPGROUPS * WARPGROUP_SIZE + WARP_SIZE) return;
    u32 cleanings = 0;
    for (index_t round = 0; find_tile(round, tile); ++round) {
      const index_t batch = tile.batch, head = tile.head, kv_head = head / $group;
      const auto load_keys = [&](int key) {
        key_ring.producer_acquire();
        key_ring.load<HEAD_ATOMS>(key_ring.full(), maps.key, key, $key_plane);
        ++key_ring.turn;
      };
      load_keys(tile.first_key);
      query_ring.producer_acquire();
      query_ring.load<HEAD_ATOMS>(query_ring.full(), maps.query, tile.query, $query_plane);
      ++query_ring.turn;
#pragma unroll 1
      for (int key = tile.first_key; key < tile.end_key; key += BLOCK_N, ++value_ring.turn) {
        if (key + BLOCK_N < tile.end_key) load_keys(key + BLOCK_N);
        // Values past the length may be NaN, which a weight of 0 would not hide.
        const bool is_ragged = HAS_LENGTHS && key + BLOCK_N > tile.keys.length;
        value_ring.producer_acquire();
        const u32 barrier = is_ragged ? landed : value_ring.full();
        value_ring.load<VALUE_ATOMS>(barrier, maps.value, key, $value_plane);
        if (!is_ragged) continue;
        barrier_wait(landed, cleanings++ % 2);
        const int first = (tile.keys.length - key) * SWIZZLE_BYTES + threadIdx.x % WARP_SIZE * 16;
        for (int at = first; at < KEY_ATOM_BYTES; at += WARP_SIZE * 16) {
          UNROLL for (int atom = 0; atom < VALUE_ATOMS; ++atom)
            *(uint4*)(shared + (value_ring.buffer() - base) + atom * KEY_ATOM_BYTES + at) = {};
        }
        fence_proxy_async();
        __syncwarp();
        if (elect_one()) barrier_arrive(value_ring.full());
      }
    }
  } else {
    warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    if (warpgroup == 1) pass_turn(warpgroup);
    const int own_column = threadIdx.x % 4 * 2;
    const int own_row = threadIdx.x / WARP_SIZE * 16 + threadIdx.x % WARP_SIZE / 4;
    const u32 own_queries = base + warpgroup * WARPGROUP_M * SWIZZLE_BYTES;

    for (index_t round = 0; find_tile(round, tile); ++round) {
      const index_t batch = tile.batch, head = tile.head;
      float scores[SCORES], sums[SUMS] = {};
      u32 weights[BLOCK_N / MMA_K][4];
      Softmax softmax{$exponent_scale * LOG2_E};
      // All of this warpgroup's queries see the keys between these two.
      const int first_query = tile.query + warpgroup * WARPGROUP_M;
      const int first_seen = first_key(tile.keys, first_query + WARPGROUP_M - 1);
      const int end_seen = end_key(tile.keys, first_query);

      const auto take_scores = [&](int first) {
        fence_operand(scores);
        key_ring.consumer_release();
        $finish_scores
        softmax.update(scores);
        fence_operand(scores);
        // This wait is a loop, which keeps the compiler from moving the softmax after what follows.
        if (first + BLOCK_N < tile.end_key) key_ring.consumer_wait();
      };

      query_ring.consumer_wait();
      key_ring.consumer_wait();
      await_turn(warpgroup);
      issue_scores(scores, own_queries, key_ring.buffer());
      pass_turn(warpgroup);
      warpgroup_wait<0>();
      take_scores(tile.first_key);
      round_weights(weights, scores);
#pragma unroll 1
      for (int key = tile.first_key + BLOCK_N; key < tile.end_key; key += BLOCK_N) {
        await_turn(warpgroup);
        issue_scores(scores, own_queries, key_ring.buffer());
        value_ring.consumer_wait();
        issue_sums(sums, weights, value_ring.buffer());
        pass_turn(warpgroup);
        warpgroup_wait<1>();
        take_scores(key);
        warpgroup_wait<0>();
        fence_operand(sums), fence_operand(weights), fence_operand(scores);
        value_ring.consumer_release();
        round_weights(weights, scores);
        UNROLL for (int i = 0; i < SUMS; ++i) sums[i] *= softmax.factor[i / 2 % 2];
      }
      query_ring.consumer_release();
      value_ring.consumer_wait();
      issue_sums(sums, weights, value_ring.buffer());
      warpgroup_wait<0>();
      fence_operand(sums), fence_operand(weights);
      value_ring.consumer_release();

      $store_sums
    }
  }
}
