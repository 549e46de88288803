// After the blockwise mainloop, a warpgroup has WARPGROUP_M rows of all the tile's columns. They go
// to the epilogue in subtiles of the usual shape, each of which it treats as a tile of its own.

constexpr int BLOCKWISE_SUBTILES = WARPGROUP_M / SUBTILE_ROWS * WARPGROUP_TILES;

FUNCTION Tile subtile_of(Tile tile, int subtile, int warpgroup) {
  const int row = subtile / WARPGROUP_TILES * SUBTILE_ROWS;
  tile.row += block_row(warpgroup, row / WGMMA_M) + row % WGMMA_M;
  tile.column += subtile % WARPGROUP_TILES * WARPGROUP_N;
  return tile;
}

FUNCTION void stage_blockwise_subtile(const Accumulators& accum, int subtile, int warpgroup) {
  const int first_row = subtile / WARPGROUP_TILES * SUBTILE_ROWS;
  const int wanted_block = first_row / WGMMA_M * WARPGROUP_TILES + subtile % WARPGROUP_TILES;
  const u32 row = accum_column() - first_row % WGMMA_M;
  const u32 first =
      address_of(epilogue_buffer<Accum>(warpgroup)) + (row * PITCH + accum_row()) * sizeof(Accum);
#pragma unroll
  for (int block = 0; block < M_BLOCKS * WARPGROUP_TILES; ++block) {
    // The stores are predicated, since the compiler would turn branches here into an index into
    // the accumulators, which registers do not allow.
    const bool predicate = block == wanted_block && row < SUBTILE_ROWS;
    const Accum* from = accum.at + block * WARPGROUP_N / 2;
#pragma unroll
    for (int i = 0; i < WARPGROUP_N / 2; i += 2) {
      const u32 to =
          first + buffer_index(accum_column_offset(i), accum_row_offset(i)) * sizeof(Accum);
      store_shared_if(predicate, to, from[i], from[i + 1]);
    }
  }
}
