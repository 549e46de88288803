// Stages the promoted mainloop's scales in the epilogue buffer, and applies them to its partial
// accumulators.

constexpr int MMAS_PER_GROUP = GROUP_K / MMA_K;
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

  FUNCTION int start(ColumnWord word) { return ROW_SCALES * BLOCK_M + word * WARPGROUP_N; }
  METHOD float& of_run(ColumnWord word, int i) { return words[start(word) + run_slot(i)]; }
  METHOD float2 of_own_columns(ColumnWord word) const {
    return reinterpret_cast<const float2*>(words + start(word))[threadIdx.x % WARPGROUP_SIZE / 4];
  }
};
static_assert(!SCALED || STAGED_GROUPS * sizeof(GroupScales) <= EPILOGUE_BUFFER_BYTES,
              "the staged scales must fit");

FUNCTION void stage_row_scales(const Args& args, const Tile& tile, int k_tile,
                               GroupScales* staged) {
  const u32 thread = threadIdx.x % WARPGROUP_SIZE;
#pragma unroll
  for (int i = 0; i < STAGED_GROUPS * BLOCK_M; i += WARPGROUP_SIZE) {
    // Neighbouring threads read neighbouring scales.
    const int group = SRC_SCALES_K_MAJOR ? thread % STAGED_GROUPS : (i + thread) / BLOCK_M;
    const int row =
        SRC_SCALES_K_MAJOR ? i / STAGED_GROUPS + thread / STAGED_GROUPS : (i + thread) % BLOCK_M;
    const u32 k = staged_k(args, tile, 0, k_tile, group);
    float scale = read<SrcScales>(args, {tile.batch, u32(min(tile.row + row, tile.row_end - 1)), k});
    if (!COLUMN_WORDS)
      scale *= read<WeightsScales>(args, {tile.batch, k, u32(min(tile.column, args.n - 1))});
    staged[group].of_row(row) = scale;
  }
}

// Copies the scales of the next SCALE_K_TILES k-tiles to shared memory. Returns whether one of this
// thread's zero points has an excess.
FUNCTION bool stage_scales(const Args& args, const Tile& tile, int k_tile, GroupScales* staged) {
  const Coord start = run_start(args, tile, 0, k_tile);
  Run<WeightsScales> scales;
  Run<WeightsZeros> zeros;
  if (COLUMN_WORDS) scales.load(args, start), zeros.load(args, start);
  if (ROW_SCALES) stage_row_scales(args, tile, k_tile, staged);
  GroupScales& own = staged[run_group()];
  bool has_excess = false;
#pragma unroll
  for (int i = 0; COLUMN_WORDS && i < RUN; ++i) {
    const float scale = scales.value(args, start, i) * WIDENED_SCALE;
    own.of_run(SCALE, i) = scale;
#if SUBTRACTS_ZERO_POINTS
    const float zero = zeros.value(args, start, i);
    const float nearest = COLUMN_WORDS > EXCESS ? fminf(fmaxf(zero, -BIAS), 15 - BIAS) : zero;
    own.of_run(ZERO_POINT, i) = __uint_as_float(encode_zero_point(nearest));
    if (COLUMN_WORDS > EXCESS) own.of_run(EXCESS, i) = (nearest - zero) * scale;
    has_excess |= nearest != zero;
#endif
  }
  return has_excess;
}

// Scales the partial accumulators of the rows from `first_row` on, and adds them to `accum`.
template <int COUNT>
FUNCTION void promote(const PartialAccum (&partial)[COUNT], int first_row,
                      const GroupScales& scales, float2 column_scales, Accumulators& accum) {
  const float columns[] = {column_scales.x, column_scales.y};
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
