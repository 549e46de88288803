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

struct Siblings {
  Args args[SIBLINGS];
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    matmul(const __grid_constant__ Siblings siblings) {
  const Args& args = siblings.args[this_sibling(siblings.args)];
  const int warpgroup = WARPGROUPS > 1 ? this_warpgroup() : 0;
  // A grouped GEMM's scheduler reads offsets that the previous grid may write.
  if (GROUPED) await_previous_grid();
  Tile tile;
  if (!TileScheduler(args, 0).next(tile)) return;
  Pipeline pipeline(args, tile);
  prefetch_scales(args, tile_of(tile, warpgroup), 0);
  await_previous_grid();
  if (args.early_pdl_trigger) launch_dependent_grids();
  pipeline.start();

  Accumulators accum[TILES];
  Operands operands;
  if (PRELOAD_OPERANDS) load_first_operands(args, tile_of(tile, warpgroup), operands);
  mainloop(args, tile, warpgroup, pipeline, accum);
  pipeline.drain();
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    const int own = role(warpgroup, t);
    if (t > 0 || !PRELOAD_OPERANDS) load_first_operands(args, tile_of(tile, own), operands);
    store_tile(args, tile_of(tile, own), subtile_count(tile), own, accum[t], operands);
  }
  if (BLOCKED_DST) zero_padding(args, tile);
}
