// Attention for a few queries, at the speed of reading the keys and values.
//
// A warp takes 16 keys at a time, straight from global memory into mma.sync's fragments. Keys are
// the 16-row side of both products, so a block's 8 rows waste little: it computes K Qᵀ, and Vᵀ Pᵀ.
// The order of a head's elements does not matter to the first, and only renames the results of the
// second, so each lane loads whole vectors and no element changes lanes.
//
// The keys go round-robin to the blocks of a row tile, and then to their warps. Results merge in a
// fixed order: within a block, then within a cluster, and then perhaps in a launch of their own.

constexpr int WARPS = THREADS / WARP_SIZE, KEY_TILE = 16;
// In a fragment, a lane is one of 4 in a quad, and its quad is one of 8.
constexpr int QUAD = 4, QUADS = 8;
constexpr int KEY_BOXES = (HEAD_SIZE + QUAD * KEY_BOX - 1) / (QUAD * KEY_BOX);
constexpr int VALUE_BOXES = (VALUE_SIZE + QUADS * VALUE_BOX - 1) / (QUADS * VALUE_BOX);
constexpr int KEY_WORDS = KEY_BOXES * KEY_BOX / 2, VALUE_WORDS = VALUE_BOXES * VALUE_BOX / 2;
constexpr int SUMS_STRIDE = VALUE_SIZE + 2;  // The padding spreads a quad's rows over the banks.
// Behind a larger grid, an early one would crowd onto the SMs that this one leaves free.
constexpr int MAX_TRIGGERING_BLOCKS = 32;

FUNCTION u32 transposed(u32 fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// This load leaves nothing in L1, so it may come before the previous grid has ended.
FUNCTION u32 peek_32(const u8* p, index_t i) { return __ldcg(reinterpret_cast<const u32*>(p) + i); }

// Keys and values are read once, so they skip L1, and L2 fetches the rest of their row at once.
FUNCTION void stream_vector(u32* words, int at, int bits, const u8* p, index_t i) {
  if (bits != 128) return load_vector(words, at, bits, p, i);
  u32* w = words + at / 32;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(reinterpret_cast<const uint4*>(p) + i));
}
#define load_vector stream_vector

FUNCTION u32 lows(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
FUNCTION u32 highs(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }

// The online softmax of some keys: their largest score, and their weights' total relative to it.
struct alignas(8) Softmax {
  float largest, total;
};

// Merges COUNT results for one element. The functions give the `i`th result's softmax and sum.
template <int COUNT, class SoftmaxOf, class SumOf>
FUNCTION Softmax merge(float& sum, SoftmaxOf softmax_of, SumOf sum_of) {
  Softmax parts[COUNT], whole = {-F32_INFINITY, 0};
  float sums[COUNT];
  UNROLL for (int i = 0; i < COUNT; ++i) parts[i] = softmax_of(i), sums[i] = sum_of(i);
  UNROLL for (int i = 0; i < COUNT; ++i) whole.largest = fmaxf(whole.largest, parts[i].largest);
  sum = 0;
  UNROLL for (int i = 0; i < COUNT; ++i) {
    const float factor = fast_exp(parts[i].largest - shift_for(whole.largest));
    whole.total = fmaf(parts[i].total, factor, whole.total), sum = fmaf(sums[i], factor, sum);
  }
  return whole;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        attention_decode($parameters) {
  __shared__ Softmax warp_softmaxes[WARPS][ROWS], block_softmaxes[ROWS];
  __shared__ float warp_sums[WARPS][ROWS][SUMS_STRIDE];
  const int warp = __shfl_sync(~0u, threadIdx.x / WARP_SIZE, 0);
  const int quad = threadIdx.x % WARP_SIZE / QUAD, lane = threadIdx.x % QUAD;
  $locate_block
  // To wait for the length would delay every other load. So it is read ahead of the previous grid's
  // end, and in the rare case that that grid then changes it, the keys are taken again.
  Keys keys = $early_keys;
  await_previous_grid();

  const Keys actual = $keys;
  u32 query_pairs[KEY_WORDS];
  UNROLL for (int box = 0; box < KEY_BOXES; ++box) {
    LOCATE_ROW(quad);
    const index_t own = (box * QUAD + lane) * KEY_BOX, column = own < HEAD_SIZE ? own : 0;
    u32* pairs = query_pairs + box * KEY_BOX / 2;
    $load_query
    UNROLL for (int i = 0; i < KEY_BOX / 2; ++i) pairs[i] = own < HEAD_SIZE ? pairs[i] : 0;
  }

  // A lane has the rows 2 × lane and the next. Its fragments hold them alternately.
  Softmax softmaxes[2];
  float sums[VALUE_WORDS][4];
  const int step = $parts * WARPS * KEY_TILE;
again:
  softmaxes[0] = softmaxes[1] = {-F32_INFINITY, 0};
  UNROLL for (int i = 0; i < VALUE_WORDS * 4; ++i) sums[i / 4][i % 4] = 0;
  const int begin = first_key(keys, ROW(0) / $group), end = end_key(keys, ROW(ROWS) / $group);
#pragma unroll 1
  for (int first = begin + (warp * $parts + part) * KEY_TILE; first < end; first += step) {
    // The last key is read in place of those after it, which may hold anything.
    u32 key_pairs[2][KEY_WORDS], value_pairs[4][VALUE_WORDS];
    UNROLL for (int i = 0; i < 2; ++i) {
      const index_t key = min(first + quad + i * QUADS, end - 1);
      UNROLL for (int box = 0; box < KEY_BOXES; ++box) {
        const index_t own = (box * QUAD + lane) * KEY_BOX, column = own < HEAD_SIZE ? own : 0;
        u32* pairs = key_pairs[i] + box * KEY_BOX / 2;
        $load_key
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const index_t key = min(first + 2 * lane + i % 2 + i / 2 * QUADS, end - 1);
      UNROLL for (int box = 0; box < VALUE_BOXES; ++box) {
        const index_t own = (box * QUADS + quad) * VALUE_BOX, column = own < VALUE_SIZE ? own : 0;
        u32* pairs = value_pairs[i] + box * VALUE_BOX / 2;
        $load_value
      }
    }

    float scores[4] = {};
    UNROLL for (int w = 0; w < KEY_WORDS; w += 2)
      mma_halves(scores,
                 {key_pairs[0][w], key_pairs[1][w], key_pairs[0][w + 1], key_pairs[1][w + 1]},
                 query_pairs[w], query_pairs[w + 1]);
    UNROLL for (int i = 0; i < 4; ++i) {
      LOCATE_ROW(2 * lane + i % 2);
      const int own = first + quad + i / 2 * QUADS;
      const index_t key = min(own, end - 1);
      const float product = scores[i], score = $score;
      scores[i] = sees(keys, query, own) ? score : -F32_INFINITY;
    }

    UNROLL for (int r = 0; r < 2; ++r) {
      Softmax& softmax = softmaxes[r];
      const float own = fmaxf(softmax.largest, fmaxf(scores[r], scores[r + 2]));
      const float largest = across_lanes<QUAD, WARP_SIZE>(own, Larger());
      const float shift = shift_for(largest), factor = fast_exp(softmax.largest - shift);
      scores[r] = fast_exp(scores[r] - shift), scores[r + 2] = fast_exp(scores[r + 2] - shift);
      softmax = {largest, fmaf(softmax.total, factor, scores[r] + scores[r + 2])};
      UNROLL for (int w = 0; w < VALUE_WORDS; ++w) sums[w][r] *= factor, sums[w][r + 2] *= factor;
    }

    const u32 near = transposed(pack(scores[0], scores[1]));
    const u32 far = transposed(pack(scores[2], scores[3]));
    UNROLL for (int w = 0; w < VALUE_WORDS; ++w) {
      const u32 a = value_pairs[0][w], b = value_pairs[1][w];
      const u32 c = value_pairs[2][w], d = value_pairs[3][w];
      mma_halves(sums[w], {lows(a, b), highs(a, b), lows(c, d), highs(c, d)}, near, far);
    }
  }
  if (keys.length != actual.length) {
    keys = actual;
    goto again;
  }
  if (gridDim.x <= MAX_TRIGGERING_BLOCKS) launch_dependent_grids();

  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = 2 * lane + r;
    softmaxes[r].total = across_lanes<QUAD, WARP_SIZE>(softmaxes[r].total, Plus());
    if (quad == 0) warp_softmaxes[warp][row] = softmaxes[r];
    UNROLL for (int w = 0; w < VALUE_WORDS; ++w) {
      const int column = (2 * w / VALUE_BOX * QUADS + quad) * VALUE_BOX + 2 * w % VALUE_BOX;
      float* to = &warp_sums[warp][row][column];
      if (row < rows && column < VALUE_SIZE) to[0] = sums[w][r], to[1] = sums[w][r + 2];
    }
  }
  __syncthreads();

  // The block's sums replace those of its first warp.
  const int elements = rows * VALUE_SIZE;
  for (int e = threadIdx.x; e < elements; e += THREADS) {
    const int row = e / VALUE_SIZE, column = e % VALUE_SIZE;
    float sum;
    const Softmax softmax = merge<WARPS>(
        sum, [&](int i) { return warp_softmaxes[i][row]; },
        [&](int i) { return warp_sums[i][row][column]; });
    warp_sums[0][row][column] = sum;
    if (column == 0) block_softmaxes[row] = softmax;
  }
  if (CLUSTER > 1) cluster_sync();
  else __syncthreads();

  // The cluster's blocks finish a warp's worth of elements in turn.
  const index_t split = part / CLUSTER;
  const int first = (warp * CLUSTER + part % CLUSTER) * WARP_SIZE + threadIdx.x % WARP_SIZE;
  for (int e = first; e < elements; e += CLUSTER * THREADS) {
    const int row = e / VALUE_SIZE;
    const index_t column = e % VALUE_SIZE;
    const auto of_block = [](auto& own, int i) {
      return CLUSTER > 1 ? *map_shared_rank(&own, i) : own;
    };
    float sum;
    const auto [largest, total] = merge<CLUSTER>(
        sum, [&](int i) { return of_block(block_softmaxes[row], i); },
        [&](int i) { return of_block(warp_sums[0][row][column], i); });
    LOCATE_ROW(row);
    $store_result
  }
  // A block must not exit while others may still read its shared memory.
  if (CLUSTER > 1) cluster_sync_relaxed();
}
