// The producer fills the pipeline. It runs ahead into the next tile during the consumers' epilogue.
//
// It is one thread, or in a grouped GEMM a warp, of which one elected thread issues the TMA loads.

// Loads one box of src for each swizzle atom, from the tile's `row` on, into every block that
// shares it.
FUNCTION void load_src(const Pipeline& pipeline, const TensorMap& src, int k_tile, int row, int y,
                       int z) {
  const u32 full_barrier = pipeline.full_barrier(pipeline.stage);
#pragma unroll
  for (int atom = 0; atom < SWIZZLE_ATOMS; ++atom) {
    const u32 to = pipeline.address(src_offset(atom, row));
    const int x = (k_tile * SWIZZLE_ATOMS + atom) * SWIZZLE_BYTES;
    if (MULTICAST == 1) tma_load(to, full_barrier, src, x, y + row, z);
    else tma_load_multicast(to, full_barrier, src, x, y + row, z, multicast_mask());
  }
}

// A box is at most 256 elements wide, so the tensor map of packed weights has elements this long.
constexpr int PACKED_ELEMENT_BYTES = 8;

// Loads a k-tile of weights. `y` is the tile's first column, or its first row of packed weights.
FUNCTION void load_weight_boxes(const Args& args, const Pipeline& pipeline,
                                const TensorMap& weights, int k_tile, int y, int z) {
  // Weights that only one tile reads would push all else out of L2, other kernels' code included.
  const bool streams = BLOCK_M <= 64 && !GROUPED && args.m <= BLOCK_M && args.batches == 1;
  const u32 full_barrier = pipeline.full_barrier(pipeline.stage);
#pragma unroll
  for (int box = 0; box < WEIGHT_BOXES; ++box) {
    const u32 to = pipeline.address(weights_offset(box));
    const int k_box = k_tile * WEIGHT_BOXES + box;
    const int x = k_box * (WEIGHT_ROW_BYTES / (PACKED_WEIGHTS ? PACKED_ELEMENT_BYTES : 1));
    if (!WEIGHTS_N_MAJOR && streams) tma_load_streaming(to, full_barrier, weights, x, y, z);
    if (!WEIGHTS_N_MAJOR && !streams) tma_load(to, full_barrier, weights, x, y, z);
#pragma unroll
    for (int i = 0; i < WEIGHTS_N_MAJOR * WARPGROUP_TILES; ++i)
      tma_load(to + i * WARPGROUP_BOX_BYTES, full_barrier, weights,
               (y + i * WARPGROUP_N) * WEIGHT_BITS / 8, k_box * WEIGHT_BOX_K, z);
  }
}

#if GATHERS
// TMA cannot gather, so the warp copies a tile's rows itself, into the same swizzled layout. Each
// lane holds the address of one row, and copies one chunk of 16 bytes at a time.
class RowGather {
 public:
  static_assert(BLOCK_M <= WARP_SIZE && MULTICAST == 1, "a lane serves one row of one block");

  METHOD RowGather(const Args& args, const Tile& tile)
      : rows(tile.rows()),
        own_row(src_row_or_null(args, min(tile.row + lane(), tile.row_end - 1))) {}

  METHOD void load(const Args& args, const Pipeline& pipeline, int k_tile) const {
#pragma unroll
    for (int i = 0; i < ROW_CHUNKS; i += ROW_LANES) {
      const int chunk = i + lane() % ROW_LANES;
      const int x = k_tile * BLOCK_K * SRC_BYTES + chunk * CHUNK_BYTES;
      const int bytes = max(min(args.k * SRC_BYTES - x, CHUNK_BYTES), 0);
#pragma unroll 1
      for (int first = 0; first < rows; first += WARP_SIZE / ROW_LANES) {
        const int row = first + lane() / ROW_LANES;
        const u8* from = reinterpret_cast<const u8*>(__shfl_sync(~0u, u64(own_row), row));
        const u32 to = src_offset(chunk / ATOM_CHUNKS, row) + swizzled(chunk % ATOM_CHUNKS, row);
        const bool reads = from && bytes;
        copy_async(pipeline.address(to), reads ? from + x : src_base(args), reads ? bytes : 0);
      }
    }
    barrier_arrive_after_copies(pipeline.full_barrier(pipeline.stage));
  }

 private:
  static constexpr int CHUNK_BYTES = 16, ATOM_CHUNKS = SWIZZLE_BYTES / CHUNK_BYTES;
  static constexpr int ROW_CHUNKS = SWIZZLE_ATOMS * ATOM_CHUNKS;
  static constexpr int ROW_LANES = ROW_CHUNKS < WARP_SIZE ? ROW_CHUNKS : WARP_SIZE;

  FUNCTION int lane() { return threadIdx.x % WARP_SIZE; }

  const int rows;
  const u8* const own_row;
};
#endif

FUNCTION void load_stage(const Args& args, const TensorMap& weights, const TensorMap& src,
                         const Pipeline& pipeline, const Tile& tile, int k_tile, int weights_z,
                         int src_z) {
  const int loads = GATHERS ? 0 : VARIABLE_M ? ceil_div(tile.rows(), BLOCK_M_STEP) : MULTICAST;
  const int rows = loads * args.box_rows;
  barrier_arrive_expect_tx(pipeline.full_barrier(pipeline.stage),
                           SRC_OFFSET + SWIZZLE_ATOMS * rows * SWIZZLE_BYTES);
  const int weights_y = PACKED_WEIGHTS ? tile.column / WARPGROUP_N : tile.column;
  load_weight_boxes(args, pipeline, weights, k_tile, weights_y, weights_z);
  int row = multicast_rank() * args.box_rows;
  if (!VARIABLE_M && !GATHERS && !UNFOLDS) load_src(pipeline, src, k_tile, row, tile.row, src_z);
#pragma unroll 1
  for (; VARIABLE_M && row < rows; row += MULTICAST * BLOCK_M_STEP)
    load_src(pipeline, src, k_tile, row, tile.row, src_z);
}

FUNCTION void produce(const Args& args, const TensorMap& weights, const TensorMap& src,
                      Pipeline pipeline) {
  Tile tile;
  for (TileScheduler scheduler(args, 0); scheduler.next(tile);) {
    const int weights_z = weights_batch_offset(args, tile.batch),
              src_z = src_batch_offset(args, tile.batch);
#if UNFOLDS
    const Window window(args, tile.row + multicast_rank() * args.box_rows);
#endif
    await_previous_grid();
    if (args.early_pdl_trigger) launch_dependent_grids();
#if GATHERS
    const RowGather gather(args, tile);
#endif
    // The consumers are still at an earlier tile.
    if (GROUPED && CONVERTS_WEIGHTS) prefetch_scales(args, tile, tile.k_tile);
#pragma unroll 1
    for (int k_tile = tile.k_tile; k_tile < tile.k_tile_end; ++k_tile, pipeline.advance()) {
      pipeline.producer_acquire();
      if (!GROUPED || elect_one())
        load_stage(args, weights, src, pipeline, tile, k_tile, weights_z, src_z);
#if GATHERS
      gather.load(args, pipeline, k_tile);
#elif UNFOLDS
      load_windows(args, pipeline, src, tile, window, k_tile);
#endif
      if (GROUPED) __syncwarp();
    }
  }
  if (GATHERS) wait_for_copies();
}
