// The mma.sync matmul gives each block one tile. docs/nvidia.md describes it, and gemm/source.py
// assembles what precedes this file.

// The tiles at the edges of a blocked dst zero its padding, some of which a vector has run into.
FUNCTION void zero_padding(const Args& args, const Tile& tile) {
  const auto padded = [](int extent, int block) { return ceil_div(extent, block) * block; };
  const int row_end = tile.row_end < args.m ? tile.row_end : padded(args.m, DST_BLOCK_M);
  const int column_end =
      tile.column + BLOCK_N < args.n ? tile.column + BLOCK_N : padded(args.n, DST_BLOCK_N);
  if (row_end <= args.m && column_end <= args.n) return;
  const u32 rows = row_end - tile.row;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < rows * (column_end - tile.column); i += THREADS) {
    const int row = tile.row + i % rows, column = tile.column + i / rows;
    const bool is_padding = row >= args.m || column >= args.n;
    store_if<DST_BYTES>(is_padding, dst_address(args, tile.batch, row, column), {});
  }
}

// A tall tile's mainloop leaves no registers for the tile itself, which waits in shared memory.
FUNCTION const Tile& parked(const Tile& tile) {
  Tile& copy = reinterpret_cast<Tile*>(shared + SHARED_BYTES)[-1];
  if (threadIdx.x == 0) copy = tile;
  __syncthreads();
  return copy;
}

struct Siblings {
  Args args[SIBLINGS];
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    matmul(const __grid_constant__ Siblings siblings) {
  const Args& args = siblings.args[this_sibling(siblings.args)];
  const int warpgroup = WARPGROUPS > 1 ? this_warpgroup() : 0;
  // A grouped GEMM's scheduler reads offsets that the previous grid may write.
  if (GROUPED) await_previous_grid();
  Tile scheduled;
  if (!TileScheduler(args, 0).next(scheduled)) return;
  Pipeline pipeline(args, scheduled);
  prefetch_scales(args, tile_of(scheduled, warpgroup), 0);
  await_previous_grid();
  if (args.early_pdl_trigger) launch_dependent_grids();
  pipeline.start();
  const Tile& tile = BLOCK_M >= 64 ? parked(scheduled) : scheduled;

  Accumulators accum[TILES];
  Operands operands[TILES];
  const auto load_operands = [&](int t) {
    load_first_operands(args, tile_of(tile, role(warpgroup, t)), operands[t]);
  };
  if (PRELOAD_OPERANDS) load_operands(0);
  mainloop(args, tile, warpgroup, pipeline, accum);
  if (!PRELOAD_OPERANDS) load_operands(0);
  pipeline.drain();
  // Every warpgroup takes as many subtiles as the first, since they share their barriers.
  const int subtiles = min(subtile_count(tile), SUBTILES);
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    const int own = role(warpgroup, t);
    if (LOADS_OPERANDS_AHEAD && t + 1 < TILES) load_operands(t + 1);
    store_tile(args, tile_of(tile, own), subtiles, own, accum[t], operands[t]);
    if (!LOADS_OPERANDS_AHEAD && t + 1 < TILES) load_operands(t + 1);
  }
  if (BLOCKED_DST) zero_padding(args, tile);
}
