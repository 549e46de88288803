// Stages the promoted mainloop's scales in shared memory, and applies them to its partial
// accumulators.

#if !WEIGHTS_IN_REGISTERS
constexpr float WIDENED_SCALE = 1.0f;
#endif

// What is staged for each column. The zero point is the nearest to the real one that widen.cuh can
// subtract. The excess is the rest of the real one, times the scale.
enum ColumnWord { SCALE, ZERO_POINT, EXCESS };
enum RowWord { ROW_SCALE, ROW_ZERO_POINT = ROW_SCALES, ROW_WORDS = ROW_SCALES + ROW_ZERO_POINTS };

// The scales of one group of K. If all the columns of a warpgroup tile have the same scale, it is
// folded into the rows' scales.
struct alignas(16) GroupScales {
  // Four words of padding move each group to other banks.
  float words[ROW_WORDS * WARPGROUP_M + COLUMN_WORDS * WARPGROUP_N + 4];

  // Within each 16 rows, the four whose accumulators one thread holds are adjacent.
  METHOD float& of_row(RowWord word, int row) {
    return words[word * WARPGROUP_M + ((row & ~14) | (row & 6) << 1 | (row & 8) >> 2)];
  }
  METHOD Words<4> of_own_rows(RowWord word, int first) const {
    return reinterpret_cast<const Words<4>*>(words + word * WARPGROUP_M + first)[threadIdx.x % 4];
  }

  FUNCTION int start(ColumnWord word) { return ROW_WORDS * WARPGROUP_M + word * WARPGROUP_N; }
  METHOD float& of_run(ColumnWord word, int i) { return words[start(word) + run_slot(i)]; }
  METHOD float2 of_own_columns(ColumnWord word) const {
    return reinterpret_cast<const float2*>(words + start(word))[threadIdx.x % WARPGROUP_SIZE / 4];
  }
};
static_assert(!SCALED || STAGED_GROUPS * sizeof(GroupScales) <= SCALE_BUFFER_BYTES,
              "the staged scales must fit");

FUNCTION void stage_rows(const Args& args, const Tile& tile, int warpgroup, int k_tile,
                         GroupScales* staged) {
  constexpr int COUNT = STAGED_GROUPS * WARPGROUP_M;
  const u32 thread = threadIdx.x % WARPGROUP_SIZE;
  if (COUNT < WARPGROUP_SIZE && thread >= COUNT) return;
#pragma unroll
  for (int i = 0; i < COUNT; i += WARPGROUP_SIZE) {
    // Neighbouring threads read neighbouring scales.
    const int group = SRC_SCALES_K_MAJOR ? thread % STAGED_GROUPS : (i + thread) / WARPGROUP_M;
    const int row = SRC_SCALES_K_MAJOR ? i / STAGED_GROUPS + thread / STAGED_GROUPS
                                       : (i + thread) % WARPGROUP_M;
    const u32 k = staged_k(args, tile, warpgroup, k_tile, group);
    const Coord at = {tile.batch, u32(min(tile.row + row, tile.row_end - 1)), k};
    float scale = read<SrcScales>(args, at);
    if (!COLUMN_WORDS)
      scale *= read<WeightsScales>(args, {tile.batch, k, u32(min(tile.column, args.n - 1))});
    if (ROW_SCALES) staged[group].of_row(ROW_SCALE, row) = scale;
    // A group past the end of K is clamped to its last index, and its padding must add nothing.
    const float zero = read<SrcZeros>(args, at);
    if (ROW_ZERO_POINTS) staged[group].of_row(ROW_ZERO_POINT, row) = k % GROUP_K ? 0.0f : zero;
  }
}

// Copies the scales of the next SCALE_K_TILES k-tiles to shared memory. Returns whether one of this
// thread's zero points has an excess.
FUNCTION bool stage_scales(const Args& args, const Tile& tile, int warpgroup, int k_tile,
                           GroupScales* staged) {
  const Coord start = run_start(args, tile, warpgroup, k_tile);
  Run<WeightsScales> scales;
  Run<WeightsZeros> zeros;
  if (COLUMN_WORDS) scales.load(args, start), zeros.load(args, start);
  if (ROW_WORDS) stage_rows(args, tile, warpgroup, k_tile, staged);
  GroupScales& own = staged[run_group()];
  bool has_excess = false;
#pragma unroll
  for (int i = 0; COLUMN_WORDS && i < RUN; ++i) {
    const float scale = scales.value(args, start, i) * WIDENED_SCALE;
    own.of_run(SCALE, i) = scale;
#if SUBTRACTS_ZERO_POINTS
    const float zero = zeros.value(args, start, i);
    const float nearest =
        COLUMN_WORDS > EXCESS ? fminf(fmaxf(zero, LOWEST_ZERO), HIGHEST_ZERO) : zero;
    own.of_run(ZERO_POINT, i) = __uint_as_float(encode_zero_point(nearest));
    if (COLUMN_WORDS > EXCESS) own.of_run(EXCESS, i) = (nearest - zero) * scale;
    has_excess |= nearest != zero;
#endif
  }
  return has_excess;
}

#if WEIGHTS_IN_REGISTERS
// A thread's A fragments for GROUPS groups of a stage, from `first` on. Where ADDS_ZERO_POINTS
// holds, a group's `offsets` are the fragment of a second MMA.
template <int GROUPS> struct GroupFragments {
  const Widener<GROUPS * MMAS_PER_GROUP> widener;
  u32 zeros[GROUPS][2], offsets[GROUPS][4], fragments[GROUPS * MMAS_PER_GROUP][4];
  int sums[GROUPS][2] = {};

  METHOD GroupFragments(const Pipeline& pipeline, int warpgroup, int first,
                        const GroupScales* scales)
      : widener(pipeline, warpgroup, first * MMAS_PER_GROUP) {
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) {
      zeros[i][0] = zeros[i][1] = encode_zero_point(0);
      if (!SUBTRACTS_ZERO_POINTS) continue;
      const float2 two = scales[first + i].of_own_columns(ZERO_POINT);
      zeros[i][0] = offsets[i][0] = offsets[i][2] = __float_as_uint(two.x);
      zeros[i][1] = offsets[i][1] = offsets[i][3] = __float_as_uint(two.y);
    }
  }

  METHOD void fill(int i) {
    widener.fill(i, zeros[i / MMAS_PER_GROUP], fragments[i]);
    if (ROW_ZERO_POINTS) add_column_sums(fragments[i], sums[i / MMAS_PER_GROUP]);
  }

  // The sums of a group's weights along K, once its fragments are filled.
  METHOD float2 column_sums(int group) const {
    const auto total = [&](int column) {
      const int offsets = ADDS_ZERO_POINTS * GROUP_K * decode_s8(zeros[group][column]);
      return quad_sum(sums[group][column]) + offsets;
    };
    return {float(total(0)), float(total(1))};
  }
};
#endif

// Scales the partial accumulators of the rows from `first_row` on, and adds them to `accum`.
// Integer sums of one group are exact in f32, so src's zero points cost them only one rounding.
template <int COUNT>
FUNCTION void promote(const PartialAccum (&partial)[COUNT], int first_row,
                      const GroupScales& scales, float2 column_scales, float2 column_sums,
                      Accumulators& accum) {
#pragma unroll
  for (int row = 0; row < 2 * COUNT; row += 16) {
    Words<4> rows, zeros;
    if (ROW_SCALES) rows = scales.of_own_rows(ROW_SCALE, first_row + row);
    if (ROW_ZERO_POINTS) zeros = scales.of_own_rows(ROW_ZERO_POINT, first_row + row);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own_row = i / 4 * 2 + i % 2;
      const auto own = [i](float2 columns) { return i / 2 % 2 ? columns.y : columns.x; };
      Accum& sum = accum.at[(first_row + row) / 2 + i];
      float term = partial[row / 2 + i];
      if (ROW_ZERO_POINTS) term = fmaf(-as_float(zeros.at[own_row]), own(column_sums), term);
      sum = ROW_SCALES ? fmaf(term * own(column_scales), as_float(rows.at[own_row]), sum)
                       : fmaf(term, own(column_scales), sum);
    }
  }
}
