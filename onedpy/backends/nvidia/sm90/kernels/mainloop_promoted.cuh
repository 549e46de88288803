// The promoted mainloop adds a partial accumulator to f32 registers after every GROUP_K of K. fp8
// needs that for accuracy, as the tensor cores keep fewer bits than f32. Scales that vary along K
// are applied at the same point.
//
// A warpgroup waits for its partial accumulators, while the tensor cores serve the other warpgroup.

// The A operands of GROUPS groups of a stage, from `first` on. `operand(i, is_new)` prepares that
// of their `i`th wgmma, and the promotion multiplies each group by the column's FACTOR. src's zero
// points multiply a group's `column_sums`.
#if WEIGHTS_IN_REGISTERS
template <int GROUPS> struct WeightsOperands : GroupFragments<GROUPS> {
  static constexpr ColumnWord FACTOR = SCALE;
  static constexpr bool HAS_OFFSETS = ADDS_ZERO_POINTS;

  METHOD WeightsOperands(const Pipeline& pipeline, int warpgroup, int first,
                         const GroupScales* scales)
      : GroupFragments<GROUPS>(pipeline, warpgroup, first, scales) {
    if (HAS_OFFSETS) fence_operand(this->offsets);
  }

  // Each fragment is widened while the wgmma before it runs.
  METHOD const auto& operand(int i, bool is_new) {
    if (is_new) this->fill(i), fence_operand(this->fragments[i]);
    if (is_new || i == 0) warpgroup_arrive();
    return this->fragments[i];
  }
};

// Weights of 1 give the sums of src, which a zero point's excess multiplies.
struct Ones {
  static constexpr ColumnWord FACTOR = EXCESS;
  static constexpr bool HAS_OFFSETS = false;
  u32 fragment[4] = {EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE};

  METHOD const auto& operand(int i, bool) {
    if (i == 0) fence_operand(fragment), warpgroup_arrive();
    return fragment;
  }
  METHOD float2 column_sums(int) const { return {GROUP_K, GROUP_K}; }
};
#else
template <int GROUPS> struct WeightsOperands {
  static constexpr ColumnWord FACTOR = SCALE;
  static constexpr bool HAS_OFFSETS = false;
  const GmmaDescriptor weights;
  const int first_mma;

  METHOD WeightsOperands(const Pipeline& pipeline, int warpgroup, int first, const GroupScales*)
      : weights(pipeline.descriptor(weights_offset(0, warpgroup))),
        first_mma(first * MMAS_PER_GROUP) {}

  METHOD GmmaDescriptor operand(int i, bool) const {
    if (i == 0) warpgroup_arrive();
    return weights + weights_mma_offset(first_mma + i);
  }
};
#endif

// Multiplies and promotes GROUPS groups of a stage, from `first` on.
//
// A tile that is too tall for one wgmma is multiplied in two equal halves, so that each takes as
// long as the other warpgroup needs for its promotion.
template <int HEIGHT, int GROUPS, class A>
FUNCTION void mma_groups(const Pipeline& pipeline, A a, int first, const GroupScales* scales,
                         bool ends_stage, Accumulators& accum) {
  constexpr int ROWS = HEIGHT > MMA_ROWS ? HEIGHT / 2 : HEIGHT;
  const GmmaDescriptor src = pipeline.descriptor(src_offset(0));
  float2 columns[GROUPS], sums[GROUPS];
#pragma unroll
  for (int i = 0; i < GROUPS; ++i)
    columns[i] = COLUMN_WORDS ? scales[first + i].of_own_columns(A::FACTOR)
                              : float2{WIDENED_SCALE, WIDENED_SCALE};
#pragma unroll
  for (int row = 0; row < HEIGHT; row += ROWS) {
    PartialAccum partial[GROUPS][ROWS / 2];
    // The last promotion must end before these partial accumulators take its registers.
    fence_operand(accum.at);
#pragma unroll
    for (int i = 0; i < GROUPS * MMAS_PER_GROUP; ++i) {
      const int group = i / MMAS_PER_GROUP;
      const GmmaDescriptor b = src + src_mma_offset(first * MMAS_PER_GROUP + i, row);
      wgmma(Rows<ROWS>(), partial[group], a.operand(i, row == 0), b, i % MMAS_PER_GROUP > 0);
      if constexpr (A::HAS_OFFSETS) wgmma(Rows<ROWS>(), partial[group], a.offsets[group], b, true);
    }
    warpgroup_commit_batch();
#if ROW_ZERO_POINTS
#pragma unroll
    for (int i = 0; row == 0 && i < GROUPS; ++i) sums[i] = a.column_sums(i);
#endif
    warpgroup_wait<0>();
    fence_operand(partial);
    if (ends_stage && row + ROWS == HEIGHT) pipeline.consumer_release(pipeline.stage);
#pragma unroll
    for (int i = 0; i < GROUPS; ++i)
      promote(partial[i], row, scales[first + i], columns[i], sums[i], accum);
  }
}

// A short tile would spend its time waiting, so it multiplies GROUPS_IN_FLIGHT groups at once.
template <int HEIGHT>
FUNCTION void mma_stage(const Pipeline& pipeline, int warpgroup, const GroupScales* scales,
                        Accumulators& accum) {
  pipeline.consumer_wait();
#pragma unroll
  for (int first = 0; first < GROUPS_PER_STAGE; first += GROUPS_IN_FLIGHT)
    mma_groups<HEIGHT, GROUPS_IN_FLIGHT>(
        pipeline, WeightsOperands<GROUPS_IN_FLIGHT>(pipeline, warpgroup, first, scales), first,
        scales, first + GROUPS_IN_FLIGHT == GROUPS_PER_STAGE, accum);
}

// Handles the rare k-tiles that have a zero point with an excess.
FUNCTION void mma_stage_with_excess(const Pipeline& pipeline, int warpgroup,
                                    const GroupScales* scales, Accumulators& accum) {
#if SUBTRACTS_ZERO_POINTS
  pipeline.consumer_wait();
#pragma unroll
  for (int group = 0; group < GROUPS_PER_STAGE; ++group) {
    mma_groups<BLOCK_M, 1>(pipeline, WeightsOperands<1>(pipeline, warpgroup, group, scales), group,
                           scales, false, accum);
    mma_groups<BLOCK_M, 1>(pipeline, Ones(), group, scales, group + 1 == GROUPS_PER_STAGE, accum);
  }
#endif
}

FUNCTION void mainloop(const Args& args, const Tile& tile, int warpgroup, Pipeline& pipeline,
                       Accumulators& accum) {
  GroupScales* staged = epilogue_buffer<GroupScales>(warpgroup);
#pragma unroll 1
  for (int k_tile = tile.k_tile; k_tile < tile.k_tile_end;) {
    const int k_tiles =
        SCALED ? min(SCALE_K_TILES, tile.k_tile_end - k_tile) : tile.k_tile_end - k_tile;
    bool has_excess = false;
    if (SCALED) {
      has_excess = stage_scales(args, tile, warpgroup, k_tile, staged);
      prefetch_scales(args, tile, k_tile + k_tiles);
      // The vote tells the compiler that the warp agrees, which keeps the pipeline in uniform
      // registers.
      if (COLUMN_WORDS > EXCESS)
        has_excess = __any_sync(~0u, any_in_warpgroup(has_excess, warpgroup));
      else sync_warpgroup(warpgroup);
    }
    if (__builtin_expect(COLUMN_WORDS > EXCESS && has_excess, false)) {
#pragma unroll 1
      for (int i = 0; i < k_tiles; ++i, pipeline.advance())
        mma_stage_with_excess(pipeline, warpgroup, staged + i * GROUPS_PER_STAGE, accum);
    } else {
      with_height<BLOCK_M>(tile.rows(), [&](auto height) {
#pragma unroll 1
        for (int i = 0; i < k_tiles; ++i, pipeline.advance())
          mma_stage<height.count>(pipeline, warpgroup, staged + i * GROUPS_PER_STAGE, accum);
      });
    }
    k_tile += k_tiles;
    // The next scales, or the epilogue, will overwrite the buffer.
    if (SCALED) sync_warpgroup(warpgroup);
  }
}
