// Which tiles of dst a block computes, and in what order.
//
// A cluster is SHARE x SPLIT blocks. SHARE neighbours along N work on the same rows, which they
// load once between them; SPLIT blocks work on the same tile, each on a slice of K.

constexpr int CLUSTER = SHARE * SPLIT;
constexpr int SLAB = 64;  // the columns of one warpgroup: the fixed side of a wgmma
constexpr int TILE_COLUMNS = WARPGROUPS * SLAB;
// Tiles that run together cover a band of this many rows, so that both operands are reused in L2.
constexpr int BAND = 2048 / TILE_ROWS;

FUNCTION int ceil_div(int a, int b) { return (u32(a) + b - 1) / b; }
FUNCTION int share_rank() { return blockIdx.x % SHARE; }
FUNCTION int split_rank() { return blockIdx.x / SHARE % SPLIT; }

struct Tile {
  int batch;
  int row, row_end;  // rows from `row_end` on belong to another expert, or to nobody
  int column;
  int step, step_end;  // this block's slice of K, in stages of the ring
};

// An element of src or of the weights, to look up its scale or zero point.
struct Place {
  int batch;
  u32 row, column;
};

// Clusters take tiles in turn. The producer and the consumers each walk the same sequence.
class TileWalk {
 public:
  // A consumer sees the columns of its own slab.
  METHOD TileWalk(const Args& args, int slab)
      : args(args), slab(slab), columns(ceil_div(args.n, SHARE * TILE_COLUMNS)) {}

  METHOD bool next(Tile& tile) {
    if (!find_batch()) return false;
    const u32 band = index / (BAND * columns), within = index % (BAND * columns);
    const u32 height = min(u32(BAND), rows() - band * BAND);
    tile.batch = batch;
    tile.row = first_row + (band * BAND + within % height) * TILE_ROWS;
    tile.row_end = row_end;
    tile.column = (within / height * SHARE + share_rank()) * TILE_COLUMNS + slab * SLAB;
    tile.step = args.steps * split_rank() / SPLIT;
    tile.step_end = args.steps * (split_rank() + 1) / SPLIT;
    index += gridDim.x / CLUSTER;
    return true;
  }

 private:
  METHOD u32 rows() const { return ceil_div(row_end - first_row, TILE_ROWS); }

  // Moves on to the batch that holds tile `index`, which is then counted from that batch's first.
  METHOD bool find_batch() {
#if GROUPED
    while (index >= rows() * columns) {
      index -= rows() * columns;
      if (++batch >= args.batches) return false;
      first_row = row_end;
      row_end = expert_end(offsets(args), batch, first_row, args.m);
    }
    return true;
#else
    row_end = args.m;
    if (index >= rows() * columns) {
      batch += index / (rows() * columns);
      index %= rows() * columns;
    }
    return batch < args.batches;
#endif
  }

  const Args& args;
  const int slab;
  const u32 columns;
  u32 index = blockIdx.x / CLUSTER;
  int batch = GROUPED ? -1 : 0;
  int first_row = 0, row_end = 0;
};
