// After the blockwise mainloop, a warpgroup has BLOCKWISE_M rows of all the tile's columns. They go
// to the epilogue in subtiles of the usual shape, each of which it treats as a tile of its own.

constexpr int BLOCKWISE_SUBTILES = BLOCKWISE_M / SUBTILE_ROWS * WARPGROUP_TILES;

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

#if ONLY_ROUNDS
// With nothing to compute, each warp rounds its own rows in registers, and stores them whole. That
// needs no barrier, and a third of the shared memory traffic, which matters most when K is short.
FUNCTION void store_rounded(const Args& args, const Tile& tile, int warpgroup,
                            const Accumulators& accum) {
  constexpr int CHUNK_BYTES = 16, CHUNK_COLUMNS = CHUNK_BYTES / DST_BYTES;
  constexpr int ROW_CHUNKS = BLOCK_N / CHUNK_COLUMNS, ROW_BYTES = (ROW_CHUNKS + 1) * CHUNK_BYTES;
  static_assert(WARP_ROWS * ROW_BYTES <= WARP_BUFFER_BYTES, "a warp's rows must fit");
  const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x % WARPGROUP_SIZE / WARP_SIZE;
  u8* buffer = warp_buffer<u8>(warpgroup);
#pragma unroll
  for (int block = 0; block < M_BLOCKS; ++block) {
    const u32 first_row = tile.row + block_row(warpgroup, block) + warp * WARP_ROWS;
    // A branch that differs between warps would cost the mainloop its uniform registers.
    if (block_row(warpgroup, block) >= tile.rows()) break;
    __syncwarp();
    const u32 own_row = address_of(buffer) + lane % WARP_ROWS * ROW_BYTES;
#pragma unroll
    for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 2) {
      const Accum* from = accum.at + block * MMA_ACCUMS + 4 * chunk;
      const u32 pairs[] = {pack_dst(from), pack_dst(from + 2),
                           pack_dst(from + 4), pack_dst(from + 6)};
      stmatrix_x4(own_row + (chunk + lane / WARP_ROWS) * CHUNK_BYTES, pairs);
    }
    __syncwarp();
    const u32 column = tile.column + lane % ROW_CHUNKS * CHUNK_COLUMNS;
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i += WARP_SIZE / ROW_CHUNKS) {
      const u32 row = i + lane / ROW_CHUNKS;
      const auto chunk =
          reinterpret_cast<const Words<4>*>(buffer + row * ROW_BYTES)[lane % ROW_CHUNKS];
      store_if<CHUNK_BYTES>(first_row + row < tile.row_end && column < args.n,
                            dst_address(args, tile.batch, first_row + row, column), chunk.at);
    }
  }
}
#endif
