// Attention for many queries, on wgmma fed by TMA, in the manner of FlashAttention-3.
//
// A persistent block has one producer warp, and two consumer warpgroups with 64 queries each. A
// consumer computes the softmax of one tile of keys while the matrix units multiply the last tile's
// weights by its values. The two consumers take turns to issue, so that one's softmax also overlaps
// the other's products.

constexpr int WARPGROUP_M = 64, BLOCK_M = WARPGROUPS * WARPGROUP_M, STAGES = 2;
constexpr int SWIZZLE_BYTES = 128, ATOM_COLUMNS = SWIZZLE_BYTES / 2, MMA_K = 16;
constexpr int QUERY_BYTES = HEAD_ATOMS * BLOCK_M * SWIZZLE_BYTES;
constexpr int KEY_ATOM_BYTES = BLOCK_N * SWIZZLE_BYTES;
constexpr int KEY_BYTES = HEAD_ATOMS * KEY_ATOM_BYTES, VALUE_BYTES = VALUE_ATOMS * KEY_ATOM_BYTES;
// A thread has two rows, and in each of them a pair of columns out of every 8.
constexpr int SCORES = BLOCK_N / 2, SUMS = VALUE_ATOMS * ATOM_COLUMNS / 2;
constexpr int CONSUMER_WARPS = WARPGROUPS * WARPGROUP_SIZE / WARP_SIZE;
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
constexpr float MAX_FOLDED_SHIFT = 256;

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

// The online softmax of a thread's two rows. Its totals are of this thread's columns only.
struct Softmax {
  float scale;  // This turns a difference of scores into a power of 2.
  float largest[2] = {-F32_INFINITY, -F32_INFINITY}, total[2] = {}, excess[2] = {}, factor[2];

  // Turns scores into weights. `factor` is then what the earlier keys' sums must be multiplied by.
  METHOD void update(float (&scores)[SCORES]) {
    float before[2], top[2], shift[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      before[r] = largest[r];
      UNROLL for (int i = 2 * r; i < SCORES; i += 4)
        largest[r] = fmaxf(largest[r], fmaxf(scores[i], scores[i + 1]));
      largest[r] = across_lanes<1, 4>(largest[r], Larger());
      top[r] = shift_for(largest[r]), shift[r] = top[r] * scale;
    }
    // One fma scales and shifts a score, which puts the shift's rounding error, the `excess`, into
    // all of a row's exponents. Where that could matter, the largest score is subtracted first.
    if (fmaxf(fabsf(shift[0]), fabsf(shift[1])) > MAX_FOLDED_SHIFT) {
      UNROLL for (int i = 0; i < SCORES; ++i) scores[i] -= top[i / 2 % 2];
      UNROLL for (int r = 0; r < 2; ++r) before[r] -= top[r], top[r] = shift[r] = 0;
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      const float error = fmaf(top[r], scale, -shift[r]);
      factor[r] = fast_exp2(fmaf(before[r] - top[r], scale, error - excess[r]));
      excess[r] = error, total[r] *= factor[r];
    }
    UNROLL for (int i = 0; i < SCORES; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -shift[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
    }
  }
};

FUNCTION void round_weights(u32 (&weights)[BLOCK_N / MMA_K][4], const float (&scores)[SCORES]) {
  UNROLL for (int i = 0; i < SCORES / 2; ++i)
    weights[i / 4][i % 4] = pack(scores[2 * i], scores[2 * i + 1]);
}

// The queries of one head that a block takes at once, and the tiles of keys that they see.
struct Tile {
  index_t batch, head;
  int query, first_key, end_key;
  Keys keys;
};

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

  // The heads go in sections whose keys and values fit L2. In a section the last queries go first,
  // since they see the most keys, and each round runs against the last, which evens out the work.
  const auto find_tile = [&](index_t round, Tile& tile) {
    const index_t t = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (t >= $all_heads * $query_tiles) return false;
    const index_t first_head = t / ($section * $query_tiles) * $section;
    const index_t heads = min($section, $all_heads - first_head);
    const index_t within = t - first_head * $query_tiles, head = first_head + within % heads;
    const index_t batch = tile.batch = head / $heads;
    tile.head = head % $heads;
    tile.query = ($query_tiles - 1 - within / heads) * BLOCK_M;
    tile.keys = $keys;
    tile.first_key = first_key(tile.keys, tile.query) / BLOCK_N * BLOCK_N;
    // Queries that see no key still get one tile, all of which is hidden.
    const int last_query = min(tile.query + BLOCK_M, int($queries)) - 1;
    tile.end_key = max(end_key(tile.keys, last_query), tile.first_key + 1);
    return true;
  };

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
    }
  }
}
