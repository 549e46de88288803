// The pipeline through which TMA feeds the tensor cores. Its barriers follow the epilogue buffers.

constexpr int BARRIER_OFFSET = EPILOGUE_BUFFER_OFFSET + WARPGROUPS * EPILOGUE_BUFFER_BYTES;
static_assert(BARRIER_OFFSET + STAGES * 16 == SHARED_BYTES, "tiling.py disagrees with this layout");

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
  template <int ROW_BYTES = SWIZZLE_BYTES>
  METHOD Descriptor<ROW_BYTES> descriptor(u32 offset) const {
    return Descriptor<ROW_BYTES>::at(base + offset) + stage * STAGE_BYTES;
  }
};

// The shared code finds plain weights in their box, and each chunk of a row of src, by these two.
// Chunks may come in any order, so neighbouring rows start at different ones, in different banks.
FUNCTION u32 place_in_weights(u32 byte) { return swizzled<WEIGHT_ROW_BYTES>(byte); }
FUNCTION u32 src_chunk(u32 row, u32 i) { return (row + i) % (SWIZZLE_BYTES / 16) * 16; }

// These two give the offsets of the operands of a stage's `i`th wgmma from those of its first.
// src has a box for each swizzle atom, or two with rows of half the length if an image's taps end
// within an atom.
FUNCTION int weights_mma_offset(int i) {
  constexpr int STEP = WEIGHTS_N_MAJOR ? MMA_K * SWIZZLE_BYTES : MMA_K_BYTES;
  return i / MMAS_PER_ATOM * WEIGHT_BOX_BYTES + i % MMAS_PER_ATOM * STEP;
}
FUNCTION int src_mma_offset(int i, int row = 0) {
  constexpr int ROW_MMAS = SRC_ROW_BYTES / MMA_K_BYTES;
  return (i / ROW_MMAS * BLOCK_M + row) * SRC_ROW_BYTES + i % ROW_MMAS * MMA_K_BYTES;
}
