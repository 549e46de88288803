// The tile scheduler: which tiles of dst a block computes, and in what order. Hopper's blocks are
// persistent, and the other family's each take one tile.
//
// A cluster has MULTICAST x SPLIT_K blocks. The MULTICAST neighbours along N have the same rows,
// and share each load of src. The SPLIT_K blocks have the same tile, and each take a part of K.
// A warpgroup tile is WARPGROUP_M rows by WARPGROUP_N columns, which are 16 for each warp. Within a
// block, warpgroups lie side by side along N, or are slices of the same columns along K or M.

constexpr int CLUSTER_SIZE = MULTICAST * SPLIT_K;
constexpr int BLOCK_N = WARPGROUP_TILES * WARPGROUP_N;
static_assert(M_SLICES == 1 || K_SLICES == 1, "a block is sliced along one dim at most");
// Tiles are rasterised in groups of this many along M, so that both operands are reused in L2.
constexpr int RASTER_GROUP = 2048 / BLOCK_M;

FUNCTION int ceil_div(int a, int b) { return (u32(a) + b - 1) / b; }
FUNCTION int multicast_rank() { return blockIdx.x % MULTICAST; }
FUNCTION int split_k_rank() { return blockIdx.x / MULTICAST % SPLIT_K; }
FUNCTION u16 multicast_mask() { return ((1 << MULTICAST) - 1) << split_k_rank() * MULTICAST; }
FUNCTION int warpgroup_tile_of(int warpgroup) {
  constexpr u32 SLICES = K_SLICES * M_SLICES;
  if constexpr (SLICES == 1) return warpgroup;
  return WARPGROUP_TILES == 1 ? 0 : warpgroup / SLICES;
}
FUNCTION int k_slice_of(int warpgroup) {
  if constexpr (K_SLICES == 1) return 0;
  return WARPGROUP_TILES == 1 ? warpgroup : u32(warpgroup) % K_SLICES;
}
FUNCTION int m_slice_of(int warpgroup) { return u32(warpgroup) % M_SLICES; }

struct Tile {
  int batch;
  int row, row_end;  // Rows from `row_end` on belong to another tile, or to none.
  int column;
  int k_tile, k_tile_end;  // This block accumulates only this range of K.

  METHOD int rows() const { return row_end - row; }
};

template <int COUNT> struct Rows {
  static constexpr int count = COUNT;
};

// With VARIABLE_M, a tile loads and multiplies only as many steps of BLOCK_M_STEP rows as it needs.
// A wgmma's shape is part of its opcode, so this calls `use` with the least height that covers
// `rows`.
template <int MAX_ROWS, class Use> FUNCTION void with_height(int rows, Use use) {
  if constexpr (VARIABLE_M && MAX_ROWS > BLOCK_M_STEP) {
    if (rows <= MAX_ROWS - BLOCK_M_STEP) return with_height<MAX_ROWS - BLOCK_M_STEP>(rows, use);
  }
  use(Rows<MAX_ROWS>());
}

// The coordinates of an element of src or of the weights, for finding its scale or zero point.
struct Coord {
  int batch;
  u32 row, column;
};

#if !GROUPED
// The rows of one matrix of the batch.
struct RowRange {
  int batch = 0, first = 0, end = 0;

  METHOD u32 m_tiles() const { return ceil_div(end - first, BLOCK_M); }
};
#endif

// Narrows a tile to the `i`th of `parts` nearly equal ranges of its rows. The result may be empty.
FUNCTION void take_part(Tile& tile, u32 i, u32 parts) {
  const u32 steps = ceil_div(tile.rows(), BLOCK_M_STEP);
  const u32 each = steps / parts, taller = steps % parts;
  tile.row += (i * each + min(i, taller)) * BLOCK_M_STEP;
  tile.row_end = min(tile.row_end, tile.row + int(each + (i < taller)) * BLOCK_M_STEP);
}

// Clusters take tiles round-robin. The producer and each consumer have a scheduler of their own,
// which in a grouped GEMM takes a whole warp.
//
// With VARIABLE_M, a matrix's rows are divided evenly among its tiles, since a short tile would
// only wait for its weights. If the last wave would leave most clusters idle, each of its tiles is
// divided among several.
class TileScheduler {
 public:
  // The tiles that it returns start at the columns of `warpgroup_tile`.
  METHOD TileScheduler(const Args& args, int warpgroup_tile)
      : args(args), warpgroup_tile(warpgroup_tile), n_tiles(ceil_div(args.n, MULTICAST * BLOCK_N)) {
    if (!GROUPED) range.end = args.m;
    if (VARIABLE_M) remaining = total_m_tiles() * n_tiles;
  }

  METHOD bool next(Tile& tile) {
    const u32 clusters = (SIBLINGS > 1 ? args.blocks : gridDim.x) / CLUSTER_SIZE;
    const u32 cluster = this_cluster();
    if (VARIABLE_M && remaining <= 0) return false;
    const u32 parts = VARIABLE_M ? max(clusters / remaining, 1u) : 1;
    index -= cluster - cluster / parts;
    if (!find_range()) return false;

    const u32 group = index_in_range() / (RASTER_GROUP * n_tiles);
    const u32 within = index_in_range() % (RASTER_GROUP * n_tiles);
    const u32 height = min(u32(RASTER_GROUP), range.m_tiles() - group * RASTER_GROUP);
    const u32 row = group * RASTER_GROUP + within % height;
    tile.batch = range.batch;
    tile.row = range.first, tile.row_end = range.end;
    if (VARIABLE_M) {
      take_part(tile, row, range.m_tiles());
      take_part(tile, cluster % parts, parts);
    } else {
      tile.row += row * MULTICAST * args.box_rows;
      tile.row_end = min(range.end, tile.row + MULTICAST * args.box_rows);
    }
    tile.column =
        (within / height * MULTICAST + multicast_rank()) * BLOCK_N + warpgroup_tile * WARPGROUP_N;
    tile.k_tile = args.k_tiles * split_k_rank() / SPLIT_K;
    tile.k_tile_end = args.k_tiles * (split_k_rank() + 1) / SPLIT_K;
    index += clusters, remaining -= clusters;
    return !VARIABLE_M || tile.rows() > 0;
  }

 private:
  METHOD u32 this_cluster() const {
    return (blockIdx.x - (SIBLINGS > 1 ? args.first_block : 0)) / CLUSTER_SIZE;
  }

#if GROUPED
  METHOD u32 total_m_tiles() const { return experts.total_m_tiles(args); }
  METHOD bool find_range() {
    // A tall tile that widens its weights has no registers to spare, and time enough to scan again.
    if (PACKED_WEIGHTS && VARIABLE_M) experts = ExpertWindow(args);
    return experts.find(args, index / n_tiles, range);
  }
  METHOD u32 index_in_range() const { return index - range.first_tile * n_tiles; }
#else
  METHOD u32 total_m_tiles() const { return args.batches * range.m_tiles(); }
  METHOD u32 index_in_range() const { return index; }

  // Advances to the matrix that holds tile `index`, and makes `index` relative to that matrix.
  METHOD bool find_range() {
    if (index >= range.m_tiles() * n_tiles) {
      range.batch += index / (range.m_tiles() * n_tiles);
      index %= range.m_tiles() * n_tiles;
    }
    return range.batch < args.batches;
  }
#endif

  const Args& args;
  const int warpgroup_tile;
  const u32 n_tiles;
  RowRange range;
#if GROUPED
  ExpertWindow experts{args};
#endif
  u32 index = this_cluster();
  // With VARIABLE_M, this counts the whole grid's tiles from the current wave on.
  int remaining = 0;
};

// One launch may run SIBLINGS problems that have the same src, each on a range of its blocks.
FUNCTION int this_sibling(const Args (&args)[SIBLINGS]) {
  int sibling = 0;
#pragma unroll
  for (int i = 1; i < SIBLINGS; ++i) sibling += blockIdx.x >= args[i].first_block;
  return sibling;
}
