// The promoted mainloop for weights that have one scale for all of a tile's columns, as DeepSeek's
// do.
//
// With A and B swapped, a thread would load a scale for every two accumulators, and shared memory
// has no bandwidth left for that. So this mainloop alone has src as wgmma's A. A warpgroup has half
// of the rows and all of the columns, and a thread needs two scales for every 64 accumulators.

constexpr int BLOCKWISE_M = BLOCK_M / WARPGROUPS;
constexpr int WGMMA_M = 64;
constexpr int M_BLOCKS = BLOCKWISE_M / WGMMA_M;
constexpr int MMA_ACCUMS = BLOCK_N / 2;
static_assert(GROUP_K == BLOCK_K && MMA_ROWS == BLOCK_N, "a k-tile is one group");

// The warpgroups take blocks of WGMMA_M rows in turn, so that both have work in a short tile.
FUNCTION int block_row(int warpgroup, int block) {
  return (block * WARPGROUPS + warpgroup) * WGMMA_M;
}

// A warp has WARP_ROWS rows of each block, and a part of the epilogue buffer to itself.
constexpr int WARP_ROWS = 16;
constexpr int WARP_BUFFER_BYTES = EPILOGUE_BUFFER_BYTES / (WARPGROUP_SIZE / WARP_SIZE);
template <class T> FUNCTION T* warp_buffer(int warpgroup) {
  const int warp = threadIdx.x % WARPGROUP_SIZE / WARP_SIZE;
  return reinterpret_cast<T*>(epilogue_buffer<u8>(warpgroup) + warp * WARP_BUFFER_BYTES);
}

// The four threads of a quad hold the same rows, so each loads the scales of one k-tile in four.
constexpr int QUAD = 4;
constexpr int THREAD_ROWS = 2 * M_BLOCKS;

// A thread's part of the scales. They are loaded four k-tiles ahead, and decoded only when needed.
struct ScaleLoader {
  int warpgroup;
  u32 rows[THREAD_ROWS], columns;

  FUNCTION u32 k(const Args& args, int k_tile) {
    return min((k_tile + threadIdx.x % QUAD) * BLOCK_K, args.k - 1u);
  }
  METHOD Coord src_coord(const Args& args, const Tile& tile, int k_tile, int i) const {
    const int row = block_row(warpgroup, i / 2) + accum_column() + i % 2 * 8;
    return {tile.batch, u32(min(tile.row + row, tile.row_end - 1)), k(args, k_tile)};
  }
  FUNCTION Coord weights_coord(const Args& args, const Tile& tile, int k_tile) {
    return {tile.batch, k(args, k_tile), u32(min(tile.column, args.n - 1))};
  }

  METHOD void load(const Args& args, const Tile& tile, int k_tile) {
    columns = load_bits<WeightsScales>(args, weights_coord(args, tile, k_tile));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
      rows[i] = load_bits<SrcScales>(args, src_coord(args, tile, k_tile, i));
  }

  METHOD void decode(const Args& args, const Tile& tile, int k_tile,
                     float (&to)[THREAD_ROWS]) const {
    const float scale = ::decode<WeightsScales>(args, weights_coord(args, tile, k_tile), columns);
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
      to[i] = ::decode<SrcScales>(args, src_coord(args, tile, k_tile, i), rows[i]) * scale;
  }
};

// Multiplies the warpgroup's first BLOCKS blocks of rows.
template <int BLOCKS>
FUNCTION void mma_k_tiles(const Args& args, const Tile& tile, ScaleLoader& loader,
                          Pipeline& pipeline, Accumulators& accum) {
  // The threads of a quad exchange their scales through the epilogue buffer, which costs only one
  // load for each k-tile.
  struct alignas(4 * THREAD_ROWS) Scales {
    float at[THREAD_ROWS];
  };
  const int warpgroup = loader.warpgroup;
  Scales* exchange = warp_buffer<Scales>(warpgroup) + threadIdx.x % WARP_SIZE / QUAD * QUAD;
  Scales scales;
#pragma unroll 1
  for (u32 k_tile = 0; k_tile < args.k_tiles; ++k_tile, pipeline.advance()) {
    const GmmaDescriptor src = pipeline.descriptor(src_offset(0, block_row(warpgroup, 0)));
    const GmmaDescriptor weights = pipeline.descriptor(weights_offset(0));
    pipeline.consumer_wait();
    if (BLOCKS == 0) __syncwarp(), pipeline.consumer_release(pipeline.stage);
#pragma unroll
    for (int part = 0; part < BLOCKS; ++part) {
      PartialAccum partial[MMA_ACCUMS];
      // The last promotion must end before these partial accumulators take its registers.
      fence_operand(accum.at);
      warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < MMAS_PER_ATOM; ++i)
        wgmma(Rows<BLOCK_N>(), partial, src + src_mma_offset(i, block_row(0, part)),
              weights + weights_mma_offset(i), i > 0);
      warpgroup_commit_batch();
      if (part == 0 && k_tile % QUAD == 0) {
        loader.decode(args, tile, k_tile, scales.at);
        __syncwarp();
        exchange[threadIdx.x % QUAD] = scales;
        __syncwarp();
        loader.load(args, tile, k_tile + QUAD);
      }
      if (part == 0) scales = exchange[k_tile % QUAD];
      warpgroup_wait<0>();
      fence_operand(partial);
      if (part == BLOCKS - 1) pipeline.consumer_release(pipeline.stage);
#pragma unroll
      for (int i = 0; i < MMA_ACCUMS; ++i) {
        Accum& sum = accum.at[part * MMA_ACCUMS + i];
        sum = fmaf(float(partial[i]), scales.at[2 * part + i / 2 % 2], sum);
      }
    }
  }
}

// `loader` must already have loaded the scales of the first k-tiles.
FUNCTION void mainloop(const Args& args, const Tile& tile, ScaleLoader& loader, Pipeline& pipeline,
                       Accumulators& accum) {
  const auto has_block = [&](int block) {
    return !VARIABLE_M || block_row(loader.warpgroup, block) < tile.rows();
  };
  static_assert(M_BLOCKS <= 2, "there is a loop for each number of blocks");
  if (has_block(M_BLOCKS - 1)) mma_k_tiles<M_BLOCKS>(args, tile, loader, pipeline, accum);
  else if (has_block(0)) mma_k_tiles<1>(args, tile, loader, pipeline, accum);
  else mma_k_tiles<0>(args, tile, loader, pipeline, accum);
  if (!ONLY_ROUNDS) sync_warpgroup(loader.warpgroup);  // The epilogue will overwrite the buffer.
}
