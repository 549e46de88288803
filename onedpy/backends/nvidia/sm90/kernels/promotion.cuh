// Stages the promoted mainloop's scales in the epilogue buffer, and applies them to its partial
// accumulators.

constexpr int MMAS_PER_GROUP = GROUP_K / MMA_K;
constexpr int GROUPS_PER_STAGE = BLOCK_K / GROUP_K;
constexpr int STAGED_GROUPS = SCALE_K_TILES * GROUPS_PER_STAGE;
#if !WIDENS
constexpr float WIDENED_SCALE = 1.0f;
#endif

// What is staged for each column. Widening subtracts the zero point that is nearest to the real one
// within the weights' own range. The excess is the rest of the zero point, times the scale.
enum ColumnWord { SCALE, ZERO_POINT, EXCESS };

// The scales of one group of K. If all the columns of a warpgroup tile have the same scale, it is
// folded into the rows' scales.
struct alignas(16) GroupScales {
  // Four words of padding move each group to other banks.
  float words[ROW_SCALES * BLOCK_M + COLUMN_WORDS * WARPGROUP_N + 4];

  // Within each 16 rows, the four whose accumulators one thread holds are adjacent.
  METHOD float& of_row(int row) { return words[(row & ~14) | (row & 6) << 1 | (row & 8) >> 2]; }
  METHOD float4 of_own_rows(int first) const {
    return reinterpret_cast<const float4*>(words + first)[threadIdx.x % 4];
  }

  // Likewise, a thread's two columns, which are 8 apart, are side by side.
  FUNCTION int start(ColumnWord word) { return ROW_SCALES * BLOCK_M + word * WARPGROUP_N; }
  METHOD float& of_column(ColumnWord word, int column) {
    return words[start(word) + ((column & ~15) | (column & 7) << 1 | (column & 8) >> 3)];
  }
  METHOD float2 of_own_columns(ColumnWord word) const {
    return reinterpret_cast<const float2*>(words + start(word))[threadIdx.x % WARPGROUP_SIZE / 4];
  }
};
static_assert(!SCALED || STAGED_GROUPS * sizeof(GroupScales) <= EPILOGUE_BUFFER_BYTES,
              "the staged scales must fit");

// Copies the scales of the next SCALE_K_TILES k-tiles to shared memory, from any layout and type.
// Returns whether one of this thread's zero points has an excess.
FUNCTION bool stage_scales(const Args& args, const Tile& tile, int k_tile, GroupScales* staged) {
  const u32 thread = threadIdx.x % WARPGROUP_SIZE;
  const auto k_of = [&](int group) -> u32 {
    return min(k_tile * BLOCK_K + group * GROUP_K, min(tile.k_tile_end * BLOCK_K, args.k) - 1);
  };
  const auto weight_at = [&](int group, u32 column) -> Coord {
    return {tile.batch, k_of(group), min(tile.column + column, args.n - 1u)};
  };
  const auto weights_scale = [&](Coord at) {
    return decode_weights_scale(args, at, load_weights_scale(args, at));
  };
#pragma unroll
  for (int i = 0; i < ROW_SCALES * STAGED_GROUPS * BLOCK_M; i += WARPGROUP_SIZE) {
    // Neighbouring threads read neighbouring scales.
    const int group = SRC_SCALES_K_MAJOR ? thread % STAGED_GROUPS : (i + thread) / BLOCK_M;
    const int row =
        SRC_SCALES_K_MAJOR ? i / STAGED_GROUPS + thread / STAGED_GROUPS : (i + thread) % BLOCK_M;
    const Coord at = {tile.batch, u32(min(tile.row + row, tile.row_end - 1)), k_of(group)};
    float scale = decode_src_scale(args, at, load_src_scale(args, at));
    if (!COLUMN_WORDS) scale *= weights_scale(weight_at(group, 0));
    staged[group].of_row(row) = scale;
  }
  bool has_excess = false;
#pragma unroll
  for (int i = 0; COLUMN_WORDS && i < STAGED_GROUPS; i += WARPGROUP_SIZE / WARPGROUP_N) {
    const int group = i + thread / WARPGROUP_N, column = thread % WARPGROUP_N;
    const Coord at = weight_at(group, column);
    const float scale = weights_scale(at) * WIDENED_SCALE;
    staged[group].of_column(SCALE, column) = scale;
#if WIDENS && SUBTRACTS_ZERO_POINTS
    const float zero = decode_weights_zero(args, at, load_weights_zero(args, at));
    const float nearest = COLUMN_WORDS > EXCESS ? fminf(fmaxf(zero, -BIAS), 15 - BIAS) : zero;
    staged[group].of_column(ZERO_POINT, column) = __uint_as_float(encode_zero_point(nearest));
    if (COLUMN_WORDS > EXCESS) staged[group].of_column(EXCESS, column) = (nearest - zero) * scale;
    has_excess |= nearest != zero;
#endif
  }
  return has_excess;
}

// Scales the partial accumulators of the rows from `first_row` on, and adds them to `accum`.
template <int COUNT>
FUNCTION void promote(const PartialAccum (&partial)[COUNT], int first_row,
                      const GroupScales& scales, ColumnWord word, Accumulators& accum) {
  float2 two = {WIDENED_SCALE, WIDENED_SCALE};
  if (COLUMN_WORDS) two = scales.of_own_columns(word);
  const float columns[] = {two.x, two.y};
#pragma unroll
  for (int row = 0; row < 2 * COUNT; row += 16) {
    float4 four = {};
    if (ROW_SCALES) four = scales.of_own_rows(first_row + row);
    const float rows[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Accum& sum = accum.at[(first_row + row) / 2 + i];
      const float term = partial[row / 2 + i], column = columns[i / 2 % 2];
      sum = ROW_SCALES ? fmaf(term * column, rows[i / 4 * 2 + i % 2], sum) : fmaf(term, column, sum);
    }
  }
}
