// A warpgroup's accumulators, which cover BLOCK_M rows by WARPGROUP_N columns of dst.
//
// A and B are swapped, so the tensor cores compute the transpose of dst. The weights are wgmma's A,
// which has a fixed M of 64 and may come from registers. src is its B, whose N shrinks to fit few
// rows.

// The sums of the stored integers along K, which correct for the other operand's zero points.
struct ZeroPointSums {
  static constexpr int ROWS = (BLOCK_M + WARPGROUP_SIZE - 1) / WARPGROUP_SIZE;

  int columns[2] = {};  // Each thread of a quad has a part of the same two columns' sums.
  int rows[ROWS] = {};
};

template <bool SIGNED> FUNCTION int add_bytes(u32 word, int total) {
  constexpr u32 ONES = 0x01010101;
  return SIGNED ? __dp4a(int(word), int(ONES), total) : __dp4a(word, ONES, u32(total));
}

FUNCTION int quad_sum(int part) {
  part += __shfl_xor_sync(~0u, part, 1);
  return part + __shfl_xor_sync(~0u, part, 2);
}

struct Accumulators {
  Accum at[BLOCK_M / 2] = {};
  ZeroPointSums sums;
};

// A thread's two columns are this far apart. Narrow N-major weights are loaded as neighbours.
constexpr int COLUMN_STEP = WEIGHTS_N_MAJOR && WEIGHT_BITS < 16 ? 1 : 8;

// The row and column of this thread's `at[0]` in the warpgroup tile, and the offsets of `at[i]`
// from it.
FUNCTION int accum_row() { return threadIdx.x % 4 * 2; }
FUNCTION int accum_column() {
  const int quad = threadIdx.x % WARP_SIZE / 4;
  return threadIdx.x % WARPGROUP_SIZE / WARP_SIZE * 16 + (COLUMN_STEP == 1 ? 2 * quad : quad);
}
FUNCTION int accum_row_offset(int i) { return i / 4 * 8 + i % 2; }
FUNCTION int accum_column_offset(int i) { return i / 2 % 2 * COLUMN_STEP; }
