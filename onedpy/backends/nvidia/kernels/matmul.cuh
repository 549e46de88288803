// The Hopper matmul: persistent blocks of WARPGROUPS consumer warpgroups and one producer thread.
// docs/hopper.md gives the design, and hopper/source.py the definitions that come before this.

// With 128 sums a thread, the consumers need the registers of a whole producer warpgroup.
constexpr bool REBALANCE = THREADS == (WARPGROUPS + 1) * WARPGROUP;
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

FUNCTION void consume(const Args& args, int warpgroup) {
  Ring ring;
  Tile tile;
  for (TileWalk walk(args); walk.next(tile);) {
    tile.column += warpgroup * SLAB;
    Sums sums;
    Inputs inputs;
    if (FETCH_EARLY) fetch_first(args, tile, inputs);
    multiply(args, tile, warpgroup, ring, sums);
    if (!FETCH_EARLY) fetch_first(args, tile, inputs);
    finish(args, tile, warpgroup, sums, inputs);
  }
  // A block must outlive the releases that its neighbours send it.
  if (SHARE > 1) meet_cluster();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if CLUSTERED
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        matmul(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap src,
               const __grid_constant__ Args args) {
  const int warpgroup = this_warpgroup();
  const bool producer = threadIdx.x == WARPGROUPS * WARPGROUP;
  if (producer) {
    prefetch_map(src);
    prefetch_map(weights);
    warm_up(args, weights);
  }
  if (threadIdx.x == 0) Ring::init();
  __syncthreads();
  if (SHARE > 1) meet_cluster();
  await_previous_grid();
  admit_next_grid();

  if (warpgroup == WARPGROUPS) {
    if (REBALANCE) shrink_registers<PRODUCER_REGISTERS>();
    if (producer) produce(args, weights, src);
  } else {
    if (REBALANCE) grow_registers<CONSUMER_REGISTERS>();
    consume(args, warpgroup);
  }
}
