// The layout of shared memory: the stages of a pipeline, and the epilogue buffers.
//
// A stage holds one k-tile, which is SWIZZLE_ATOMS swizzle atoms long. gpu/gemm/tiling.py computes
// the size of the same layout.

constexpr int SWIZZLE_BYTES = 128;
constexpr int SWIZZLE_K = SWIZZLE_BYTES / SRC_BYTES;
constexpr int BLOCK_K = SWIZZLE_ATOMS * SWIZZLE_K;
// Each warpgroup multiplies this many of a stage's swizzle atoms.
constexpr int WARPGROUP_ATOMS = SWIZZLE_ATOMS / K_SLICES;
constexpr int MMA_K_BYTES = 32;  // One MMA consumes this much of each row.
constexpr int MMA_K = MMA_K_BYTES / SRC_BYTES;
constexpr int MMAS_PER_ATOM = SWIZZLE_BYTES / MMA_K_BYTES;
constexpr int MMAS_PER_STAGE = WARPGROUP_ATOMS * MMAS_PER_ATOM;
constexpr int MMAS_PER_GROUP = GROUP_K / MMA_K;

// A box of weights covers WEIGHT_BOX_K of K. If they are K-major it has a swizzled row for each of
// the block's columns. If they are N-major each warpgroup tile has a box of its own, with a row
// for each index of K. If they are packed it has a row for each warpgroup tile.
constexpr int WARPGROUP_BOX_BYTES = WARPGROUP_N * WEIGHT_BOX_K * WEIGHT_BITS / 8;
constexpr int WEIGHT_BOX_BYTES = WARPGROUP_TILES * WARPGROUP_BOX_BYTES;
constexpr int WEIGHT_BOXES = BLOCK_K / WEIGHT_BOX_K;
constexpr int SRC_BOX_BYTES = BLOCK_M * SWIZZLE_BYTES;

constexpr int SRC_OFFSET = WEIGHT_BOXES * WEIGHT_BOX_BYTES;
constexpr int STAGE_BYTES = SRC_OFFSET + SWIZZLE_ATOMS * SRC_BOX_BYTES;

extern __shared__ __align__(1024) u8 shared[];

// These pass through a shuffle, so that the compiler keeps what derives from them in uniform
// registers.
FUNCTION int this_warpgroup() { return __shfl_sync(~0u, threadIdx.x / WARPGROUP_SIZE, 0); }
FUNCTION int this_warp() { return __shfl_sync(~0u, threadIdx.x / WARP_SIZE, 0); }

// Each warpgroup's accumulators pass through a buffer of its own.
template <class T> FUNCTION T* epilogue_buffer(int warpgroup) {
  return reinterpret_cast<T*>(shared + EPILOGUE_BUFFER_OFFSET + warpgroup * EPILOGUE_BUFFER_BYTES);
}

// These two give offsets within a stage. `box`, `atom` and `row` count from the warpgroup's first.
FUNCTION u32 weights_offset(int box, int warpgroup = 0) {
  box += k_slice_of(warpgroup) * (WEIGHT_BOXES / K_SLICES);
  return box * WEIGHT_BOX_BYTES + warpgroup_tile_of(warpgroup) * WARPGROUP_BOX_BYTES;
}
FUNCTION u32 src_offset(int atom, int row = 0, int warpgroup = 0) {
  return SRC_OFFSET + (atom + k_slice_of(warpgroup) * WARPGROUP_ATOMS) * SRC_BOX_BYTES +
         (row + m_slice_of(warpgroup) * WARPGROUP_M) * SWIZZLE_BYTES;
}

// The offset of a 16-byte chunk within its swizzled row.
FUNCTION u32 swizzled(u32 chunk, u32 row) { return (chunk ^ row % 8) * 16; }

// The same permutation, for an offset within a box whose rows have ROW_BYTES.
template <int ROW_BYTES> FUNCTION u32 swizzled(u32 byte) {
  return byte ^ (byte >> 3 & (ROW_BYTES - 16));
}
