// Finds the expert that a tile of a grouped GEMM belongs to.
//
// To walk through 128 experts' offsets one by one would take microseconds. So a whole warp scans a
// window of experts at once, in which each lane has a few neighbours, and only those are walked.

// The rows of one expert. `first_tile` counts the tiles along M of all the experts before it.
struct RowRange {
  int batch, first, end;
  u32 first_tile;

  METHOD u32 m_tiles() const { return (u32(end - first) + BLOCK_M - 1) / BLOCK_M; }
  METHOD void advance(const Args& args) {
    first_tile += m_tiles(), first = end;
    if (++batch < args.batches) end = expert_end(expert_offsets(args), batch, first, args.m);
  }
};

template <class Combine> FUNCTION u32 inclusive_scan(u32 value, Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < WARP_SIZE; lanes *= 2) {
    const u32 lower = __shfl_up_sync(~0u, value, lanes);
    if (threadIdx.x % WARP_SIZE >= lanes) value = combine(value, lower);
  }
  return value;
}

// All the lanes of a warp must call each method together.
class ExpertWindow {
 public:
  METHOD explicit ExpertWindow(const Args& args) { scan(args, 0, 0); }

  // Finds the expert of the `m_tile`th tile along M, if there is one. Tiles must come in order.
  METHOD bool find(const Args& args, u32 m_tile, RowRange& range) {
    while (m_tile >= last(tile_end)) {
      if (!next(args)) return false;
    }
    const int lane = __popc(__ballot_sync(~0u, tile_end <= m_tile));
    const int row = before(lane, row_end, first_row);
    range = {base + lane * LANE_EXPERTS - 1, row, row, before(lane, tile_end, first_tile)};
    do range.advance(args);
    while (m_tile >= range.first_tile + range.m_tiles());
    return true;
  }

  METHOD u32 total_m_tiles(const Args& args) const {
    ExpertWindow window = *this;
    while (window.next(args)) {}
    return last(window.tile_end);
  }

 private:
  static constexpr int LANE_EXPERTS = 4, EXPERTS = LANE_EXPERTS * WARP_SIZE;

  FUNCTION u32 last(u32 value) { return __shfl_sync(~0u, value, WARP_SIZE - 1); }
  // The value of the lane before `lane`, or `first` for lane 0.
  FUNCTION u32 before(int lane, u32 value, u32 first) {
    const u32 lower = __shfl_sync(~0u, value, lane - 1);
    return lane ? lower : first;
  }

  METHOD bool next(const Args& args) {
    if (args.batches - base <= EXPERTS) return false;
    base += EXPERTS;
    scan(args, last(row_end), last(tile_end));
    return true;
  }

  METHOD void scan(const Args& args, u32 row, u32 tile) {
    const int lane = threadIdx.x % WARP_SIZE;
    first_row = row, first_tile = tile;
    u32 ends[LANE_EXPERTS], end = row;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      // Past the last expert, its end is read again, which adds no rows.
      const u32 expert = min(u32(base) + lane * LANE_EXPERTS + i, args.batches - 1u);
      ends[i] = end = expert_end(expert_offsets(args), expert, end, args.m);
    }
    row_end = inclusive_scan(end, [](u32 a, u32 b) { return max(a, b); });
    u32 begin = before(lane, row_end, row), tiles = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      end = max(begin, ends[i]);
      tiles += (end - begin + BLOCK_M - 1) / BLOCK_M, begin = end;
    }
    tile_end = tile + inclusive_scan(tiles, [](u32 a, u32 b) { return a + b; });
  }

  int base = 0;  // This is the window's first expert.
  u32 first_row, first_tile;
  u32 row_end, tile_end;  // Here this lane's experts end.
};
