// The layout of shared memory, and the pipeline through which TMA feeds the tensor cores.
//
// A stage holds one k-tile, which is SWIZZLE_ATOMS swizzle atoms long. gpu/gemm/tiling.py computes
// the size of the same layout.

constexpr int SWIZZLE_BYTES = 128;
constexpr int SWIZZLE_K = SWIZZLE_BYTES / SRC_BYTES;
constexpr int BLOCK_K = SWIZZLE_ATOMS * SWIZZLE_K;
// Each warpgroup multiplies this many of a stage's swizzle atoms.
constexpr int WARPGROUP_ATOMS = SWIZZLE_ATOMS / K_SLICES;
constexpr int MMA_K_BYTES = 32;  // One wgmma consumes this much of each row.
constexpr int MMA_K = MMA_K_BYTES / SRC_BYTES;
constexpr int MMAS_PER_ATOM = SWIZZLE_BYTES / MMA_K_BYTES;

// A TMA box of weights covers WEIGHT_BOX_K of K. If they are K-major it has a swizzled row for each
// of the block's columns. If they are N-major each warpgroup tile has a box of its own, with a row
// for each index of K. If they are packed it has a row for each warpgroup tile.
constexpr int WARPGROUP_BOX_BYTES = WARPGROUP_N * WEIGHT_BOX_K * WEIGHT_BITS / 8;
constexpr int WEIGHT_BOX_BYTES = WARPGROUP_TILES * WARPGROUP_BOX_BYTES;
constexpr int WEIGHT_BOXES = BLOCK_K / WEIGHT_BOX_K;
constexpr int SRC_BOX_BYTES = BLOCK_M * SWIZZLE_BYTES;

constexpr int SRC_OFFSET = WEIGHT_BOXES * WEIGHT_BOX_BYTES;
constexpr int STAGE_BYTES = SRC_OFFSET + SWIZZLE_ATOMS * SRC_BOX_BYTES;
constexpr int EPILOGUE_BUFFER_OFFSET = STAGES * STAGE_BYTES;
constexpr int BARRIER_OFFSET = EPILOGUE_BUFFER_OFFSET + WARPGROUPS * EPILOGUE_BUFFER_BYTES;
static_assert(BARRIER_OFFSET + STAGES * 16 == SHARED_BYTES, "tiling.py disagrees with this layout");

extern __shared__ __align__(1024) u8 shared[];

FUNCTION u32 address_of(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// These pass through a shuffle, so that the compiler keeps what derives from them in uniform
// registers.
FUNCTION int this_warpgroup() { return __shfl_sync(~0u, threadIdx.x / WARPGROUP_SIZE, 0); }
FUNCTION int this_warp() { return __shfl_sync(~0u, threadIdx.x / WARP_SIZE, 0); }

// Each warpgroup has a buffer, which holds scales during the mainloop and accumulators in the
// epilogue.
template <class T> FUNCTION T* epilogue_buffer(int warpgroup) {
  return reinterpret_cast<T*>(shared + EPILOGUE_BUFFER_OFFSET + warpgroup * EPILOGUE_BUFFER_BYTES);
}

// One lane of a consumer warp releases a stage to each producer. If gathered rows are read by
// ldmatrix, every lane releases its own reads, since that is the only order that racecheck follows.
constexpr int RELEASING_LANES = GATHERS && USES_MMA_SYNC ? WARP_SIZE : MULTICAST;

// The barriers of the stages, and the producer's or one consumer's position among them.
struct Pipeline {
  // Without the shuffle, the compiler derives this from a slow special register at every use.
  const u32 base = __shfl_sync(~0u, address_of(shared), 0);
  int stage = 0;
  u32 phase = 0;

  METHOD u32 full_barrier(int stage) const { return base + BARRIER_OFFSET + stage * 16; }
  METHOD u32 empty_barrier(int stage) const { return full_barrier(stage) + 8; }

  METHOD void init() const {
    for (int stage = 0; stage < STAGES; ++stage) {
      barrier_init(full_barrier(stage), 1 + GATHERS * WARP_SIZE);
      barrier_init(empty_barrier(stage),
                   RELEASING_LANES * WARPGROUPS * (WARPGROUP_SIZE / WARP_SIZE));
    }
    fence_barrier_init();
  }

  // Each consumer warp releases a stage to every producer that writes into it.
  METHOD void consumer_release(int stage) const {
    const int lane = threadIdx.x % WARP_SIZE;
    if (MULTICAST == 1 && lane < RELEASING_LANES) barrier_arrive(empty_barrier(stage));
    if (MULTICAST > 1 && lane < MULTICAST)
      barrier_arrive_remote(empty_barrier(stage), split_k_rank() * MULTICAST + lane);
  }

  METHOD void consumer_release_previous() const { consumer_release((stage ? stage : STAGES) - 1); }
  METHOD void consumer_wait() const {
    barrier_wait(full_barrier(stage), phase);
    if (GATHERS && !USES_MMA_SYNC) fence_proxy_async();  // Gathered rows do not come by TMA.
  }
  METHOD void producer_acquire() const { barrier_wait(empty_barrier(stage), phase ^ 1); }
  METHOD void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  // These three take an offset within the current stage.
  METHOD u32 address(u32 offset) const { return base + stage * STAGE_BYTES + offset; }
  template <class T> METHOD T load(u32 offset) const {
    return *static_cast<const T*>(__cvta_shared_to_generic(address(offset)));
  }
  METHOD GmmaDescriptor descriptor(u32 offset) const {
    return GmmaDescriptor::at(base + offset) + stage * STAGE_BYTES;
  }
};

// These two give offsets within a stage. `box` and `atom` count from the warpgroup's first.
FUNCTION u32 weights_offset(int box, int warpgroup = 0) {
  box += k_slice_of(warpgroup) * (WEIGHT_BOXES / K_SLICES);
  return box * WEIGHT_BOX_BYTES + warpgroup_tile_of(warpgroup) * WARPGROUP_BOX_BYTES;
}
FUNCTION u32 src_offset(int atom, int row = 0, int warpgroup = 0) {
  return SRC_OFFSET + (atom + k_slice_of(warpgroup) * WARPGROUP_ATOMS) * SRC_BOX_BYTES +
         row * SWIZZLE_BYTES;
}

// The offset of a 16-byte chunk within its swizzled row.
FUNCTION u32 swizzled(u32 chunk, u32 row) { return (chunk ^ row % 8) * 16; }

// These two give the offsets of the operands of a stage's `i`th wgmma from those of its first.
FUNCTION int weights_mma_offset(int i) {
  constexpr int STEP = WEIGHTS_N_MAJOR ? MMA_K * SWIZZLE_BYTES : MMA_K_BYTES;
  return i / MMAS_PER_ATOM * WEIGHT_BOX_BYTES + i % MMAS_PER_ATOM * STEP;
}
FUNCTION int src_mma_offset(int i, int row = 0) {
  return i / MMAS_PER_ATOM * SRC_BOX_BYTES + row * SWIZZLE_BYTES + i % MMAS_PER_ATOM * MMA_K_BYTES;
}
