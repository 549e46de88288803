// The Hopper matmul is a persistent, warp-specialised kernel with WARPGROUPS consumer warpgroups
// and one producer. docs/nvidia.md describes it, and gemm/source.py assembles what precedes
// this file.

// With 128 accumulators in each thread, the consumers need the registers of a producer warpgroup.
constexpr bool REALLOCATES_REGISTERS = THREADS == (WARPGROUPS + 1) * WARPGROUP_SIZE;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;

#if BLOCKWISE
// The next tile's first scales are loaded during the epilogue.
FUNCTION void consume(const Args& args, int warpgroup, Pipeline pipeline) {
  Tile tile, next_tile;
  TileScheduler scheduler(args, 0);
  ScaleLoader loader{warpgroup};
  bool more = scheduler.next(tile);
  await_previous_grid();
  if (more) loader.load(args, tile, 0);
  for (; more; tile = next_tile) {
    Accumulators accum;
    Operands next;
    if (PRELOAD_OPERANDS) load_first_operands(args, subtile_of(tile, 0, warpgroup), next);
    mainloop(args, tile, loader, pipeline, accum);
    if (!PRELOAD_OPERANDS) load_first_operands(args, subtile_of(tile, 0, warpgroup), next);
    more = scheduler.next(next_tile);
    if (more) loader.load(args, next_tile, 0);
#if ONLY_ROUNDS
    store_rounded(args, tile, warpgroup, accum);
#else
#pragma unroll 1
    for (int subtile = 0; subtile < BLOCKWISE_SUBTILES; ++subtile) {
      if (VARIABLE_M && subtile_of(tile, subtile, warpgroup).rows() <= 0) break;
      const Operands operands = next;
      load_first_operands(args, subtile_of(tile, subtile + 1, warpgroup), next);
      stage_blockwise_subtile(accum, subtile, warpgroup);
      store_subtile(args, subtile_of(tile, subtile, warpgroup), 0, warpgroup, operands, [] {});
    }
#endif
  }
}
#elif OVERLAPPED_SUBTILES
// The tensor cores would be idle through each epilogue. So a tile's last subtiles are deferred, one
// in the epilogue buffer and the rest in spare registers, and stored between the next tile's
// k-tiles.
FUNCTION void consume(const Args& args, int warpgroup, Pipeline pipeline) {
  constexpr int EXPOSED_SUBTILES = SUBTILES - OVERLAPPED_SUBTILES;
  constexpr int DEFERRED = (OVERLAPPED_SUBTILES - 1) * SUBTILE_ACCUMS;
  Accumulators accum;
  Tile tile, next;
  TileScheduler scheduler(args, warpgroup);
  int started = 0;
  for (bool more = scheduler.next(tile); more; tile = next) {
    Operands operands;
    await_previous_grid();
    load_first_operands(args, tile, operands);
    mainloop(args, tile, warpgroup, pipeline, accum, started);
    more = scheduler.next(next);
    if (more) prefetch_operands(args, next);
    const int subtiles = subtile_count(tile);
    // Interleaved passes are slower, so they pay only if there are enough k-tiles to hide them.
    const bool overlaps =
        more && subtiles > EXPOSED_SUBTILES && 2 * args.k_tiles >= OVERLAPPED_SUBTILES * PASSES;
    store_tile(args, tile, overlaps ? EXPOSED_SUBTILES : subtiles, warpgroup, accum, operands);
    const ZeroPointSums sums = accum.sums;
    accum.sums = {}, started = 0;
    if (!overlaps) continue;

    Accum deferred[DEFERRED];
#pragma unroll
    for (int i = 0; i < DEFERRED; ++i) deferred[i] = accum.at[BLOCK_M / 2 - DEFERRED + i];
    stage_subtile(accum.at, sums, EXPOSED_SUBTILES, warpgroup);
    fence_operand(deferred);
    fence_operand(accum.at);
#pragma unroll 1
    for (int subtile = EXPOSED_SUBTILES; subtile < subtiles; ++subtile) {
      if (subtile > EXPOSED_SUBTILES) {
        load_subtile_operands(args, tile, subtile, operands);
        stage_subtile(deferred, sums, subtile, warpgroup);
      }
      store_subtile(args, tile, subtile, warpgroup, operands, [&] {
        if (started < args.k_tiles) mma_stage(next, started++ == 0, warpgroup, pipeline, accum);
      });
    }
  }
  warpgroup_wait<0>();  // No wgmma is pending, but the compiler cannot tell.
}
#else
FUNCTION void consume(const Args& args, int warpgroup, Pipeline pipeline) {
  Tile tile;
  for (TileScheduler scheduler(args, warpgroup_tile_of(warpgroup)); scheduler.next(tile);) {
    Accumulators accum;
    Operands operands;
    prefetch_scales(args, tile, tile.k_tile);
    await_previous_grid();
    prefetch_operands(args, tile);
    if (PRELOAD_OPERANDS) load_first_operands(args, tile, operands);
    fence_operand(accum.at);
    mainloop(args, tile, warpgroup, pipeline, accum);
    if (!PRELOAD_OPERANDS) load_first_operands(args, tile, operands);
    store_tile(args, tile, subtile_count(tile), warpgroup, accum, operands);
  }
}
#endif

struct Siblings {
  TensorMap weights[SIBLINGS];
  Args args[SIBLINGS];
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#if CLUSTERED
    __cluster_dims__(CLUSTER_SIZE, 1, 1)
#endif
        matmul(const __grid_constant__ TensorMap src, const __grid_constant__ Siblings siblings) {
  const TensorMap& weights = siblings.weights[this_sibling(siblings.args)];
  const Args& args = siblings.args[this_sibling(siblings.args)];
  const int warpgroup = this_warpgroup();
  const Pipeline pipeline;
  if (threadIdx.x == WARPGROUPS * WARPGROUP_SIZE) {
    if (!GATHERS) prefetch_tensor_map(src);
    prefetch_tensor_map(weights);
  }
  if (threadIdx.x == 0) pipeline.init();
  __syncthreads();
  if (MULTICAST > 1) cluster_sync_relaxed();
  // Scheduling a tile takes a few hundred cycles, so each role does that before it waits for the
  // previous grid. But a grouped GEMM's scheduler reads offsets that the previous grid may write.
  if (GROUPED) await_previous_grid();

  if (warpgroup == WARPGROUPS) {
    if (REALLOCATES_REGISTERS) warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (this_warp() == WARPGROUPS * WARPGROUP_SIZE / WARP_SIZE && (GROUPED || elect_one()))
      produce(args, weights, src, pipeline);
  } else {
    if (REALLOCATES_REGISTERS) warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    consume(args, warpgroup, pipeline);
    // A block must not exit while other blocks may still arrive on its barriers.
    if (MULTICAST > 1) cluster_sync_relaxed();
  }
}
