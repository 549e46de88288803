// The promoted mainloop adds a partial accumulator to f32 registers after every GROUP_K of K. fp8
// needs that for accuracy, as the tensor cores keep fewer bits than f32. Scales that vary along K
// are applied at the same point.
//
// A group's weights stay in registers while its rows pass by, one slab at a time.

static_assert(SLAB_ROWS == 16, "`promote` takes 16 rows");

// What one tile needs in order to multiply and promote a group.
struct GroupWeights : GroupFragments<1> {
  const GroupScales& scales;
  float2 columns = {WIDENED_SCALE, WIDENED_SCALE}, totals = {};

  // `staged` starts at the stage's first group.
  METHOD GroupWeights(const Pipeline& pipeline, int role, int group, const GroupScales* staged)
      : GroupFragments<1>(pipeline, role, group, staged), scales(staged[group]) {
#pragma unroll
    for (int i = 0; i < MMAS_PER_GROUP; ++i) fill(i);
    if (COLUMN_WORDS) columns = scales.of_own_columns(SCALE);
    if (ROW_ZERO_POINTS) totals = column_sums(0);
  }
};

// With HAS_EXCESS, weights of 1 also give the sums of src, which a zero point's excess multiplies.
template <bool HAS_EXCESS>
FUNCTION void mma_group(const Pipeline& pipeline, int warpgroup, int group, int first_staged,
                        Accumulators (&accum)[TILES]) {
  auto weights = per_tile(warpgroup, [&](int own) {
    return GroupWeights(pipeline, own, group, scale_buffer<GroupScales>(own) + first_staged);
  });
#pragma unroll
  for (int row = 0; row < WARPGROUP_M; row += SLAB_ROWS) {
    PartialAccum partial[TILES][SLAB_ROWS / 2] = {}, row_sums[SLAB_ROWS / 2] = {};
#pragma unroll
    for (int i = 0; i < MMAS_PER_GROUP; ++i) {
      u32 slab[4];
      load_slab(pipeline, warpgroup, group * MMAS_PER_GROUP + i, row, slab);
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        mma_slab(partial[t], weights[t].fragments[i], slab);
        if (ADDS_ZERO_POINTS) mma_slab(partial[t], weights[t].offsets[0], slab);
      }
      if (HAS_EXCESS) mma_slab(row_sums, {EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE}, slab);
    }
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      const GroupScales& scales = weights[t].scales;
      promote(partial[t], row, scales, weights[t].columns, weights[t].totals, accum[t]);
      if (HAS_EXCESS)
        promote(row_sums, row, scales, scales.of_own_columns(EXCESS), {GROUP_K, GROUP_K}, accum[t]);
    }
  }
}

template <bool HAS_EXCESS>
FUNCTION void mma_k_tiles(int k_tiles, int warpgroup, Pipeline& pipeline,
                          Accumulators (&accum)[TILES]) {
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    pipeline.advance();
#pragma unroll
    for (int group = 0; group < GROUPS_PER_STAGE; ++group) {
      mma_group<HAS_EXCESS>(pipeline, warpgroup, group, k_tile * GROUPS_PER_STAGE, accum);
#pragma unroll
      for (int i = 0; i < MMAS_PER_GROUP; ++i) pipeline.refill(group * MMAS_PER_GROUP + i);
    }
  }
}

FUNCTION void mainloop(const Args& args, const Tile& tile, int warpgroup, Pipeline& pipeline,
                       Accumulators (&accum)[TILES]) {
  if (!SCALED) return mma_k_tiles<false>(args.k_tiles, warpgroup, pipeline, accum);
#pragma unroll 1
  for (int k_tile = 0; k_tile < args.k_tiles; k_tile += SCALE_K_TILES) {
    const int k_tiles = min(SCALE_K_TILES, args.k_tiles - k_tile);
    if (k_tile) __syncthreads();  // The last scales are about to be overwritten.
    bool has_excess = false;
#pragma unroll 1
    for (int t = 0; t < TILES; ++t) {
      const int own = role(warpgroup, t);
      const Tile own_tile = tile_of(tile, own);
      has_excess |= stage_scales(args, own_tile, own, k_tile, scale_buffer<GroupScales>(own));
      prefetch_scales(args, own_tile, k_tile + k_tiles);
    }
    // The barrier at the start of the next k-tile also makes the scales visible.
    if (COLUMN_WORDS > EXCESS && __syncthreads_or(has_excess))
      mma_k_tiles<true>(k_tiles, warpgroup, pipeline, accum);
    else mma_k_tiles<false>(k_tiles, warpgroup, pipeline, accum);
  }
}
