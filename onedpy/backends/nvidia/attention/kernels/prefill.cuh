// What the kernels for many queries share. A warp has 16 queries, and takes BLOCK_N keys at a time.

constexpr int SWIZZLE_BYTES = 128, ATOM_COLUMNS = SWIZZLE_BYTES / 2, MMA_K = 16;
constexpr int QUERY_BYTES = HEAD_ATOMS * BLOCK_M * SWIZZLE_BYTES;
constexpr int KEY_ATOM_BYTES = BLOCK_N * SWIZZLE_BYTES;
constexpr int KEY_BYTES = HEAD_ATOMS * KEY_ATOM_BYTES, VALUE_BYTES = VALUE_ATOMS * KEY_ATOM_BYTES;
// A thread has two rows, and in each of them a pair of columns out of every 8.
constexpr int SCORES = BLOCK_N / 2;
constexpr float MAX_FOLDED_SHIFT = 256;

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
