// A warpgroup's accumulators, which cover WARPGROUP_M rows by WARPGROUP_N columns of dst.
//
// A and B are swapped, so the tensor cores compute the transpose of dst. The weights are A, of
// which each warp has 16 columns, and which may come from registers. src is B, which shrinks to fit
// few rows. wgmma and mma.sync lay the result out alike.

// The sums of the stored integers along K, which correct for the other operand's zero points.
struct ZeroPointSums {
  static constexpr int ROWS = (WARPGROUP_M + WARPGROUP_SIZE - 1) / WARPGROUP_SIZE;

  int columns[2] = {};  // Each thread of a quad has a part of the same two columns' sums.
  int rows[ROWS] = {};
};

template <bool SIGNED> FUNCTION int add_bytes(u32 word, int total) {
  return SIGNED ? __dp4a(int(word), int(EACH_BYTE), total) : __dp4a(word, EACH_BYTE, u32(total));
}

FUNCTION int quad_sum(int part) {
  part += __shfl_xor_sync(~0u, part, 1);
  return part + __shfl_xor_sync(~0u, part, 2);
}

// Adds a stage of src to the sums of this thread's rows.
FUNCTION void add_row_sums(const Pipeline& pipeline, int warpgroup, ZeroPointSums& sums) {
  constexpr int CHUNKS = SWIZZLE_BYTES / 16;
#pragma unroll
  for (int i = 0; i < WARPGROUP_ATOMS * ZeroPointSums::ROWS; ++i) {
    const u32 row = threadIdx.x % WARPGROUP_SIZE + i / WARPGROUP_ATOMS * WARPGROUP_SIZE;
    if (row >= WARPGROUP_M) continue;
    int partial[4] = {};  // Four independent chains hide the latency of dp4a.
#pragma unroll
    for (int j = 0; j < CHUNKS; ++j) {
      const u32 start = src_offset(i % WARPGROUP_ATOMS, row, warpgroup);
      const auto chunk = pipeline.load<Words<4>>(start + src_chunk(row, j));
#pragma unroll
      for (int k = 0; k < 4; ++k) partial[k] = add_bytes<SRC_SIGNED>(chunk.at[k], partial[k]);
    }
    sums.rows[i / WARPGROUP_ATOMS] += partial[0] + partial[1] + partial[2] + partial[3];
  }
  __syncwarp();
}

struct Accumulators {
  Accum at[WARPGROUP_M / 2] = {};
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
