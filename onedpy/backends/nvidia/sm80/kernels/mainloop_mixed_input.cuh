// The mixed-input mainloop multiplies a 16-bit float src by narrower weights. dequantize.cuh
// converts the weights in registers, from where they go to the tensor cores as A fragments.

// The largest tiles have no registers for the next scales, and other blocks to hide their latency.
constexpr bool LOADS_SCALES_AHEAD = TILES == 1 || (BLOCKS_PER_SM < 3 && WARPGROUP_M <= 64);

// Multiplies one stage, whose scales start at the staged group `first_staged`.
//
// IS_UNUSUAL is for the rare k-tiles with a scale or a zero point that the usual way does not take.
// Where weights could overflow f16, a thread scales them down for the length of a group, and
// likewise the accumulators of the same two columns, which is exact.
template <class Way, bool IS_UNUSUAL>
FUNCTION void mma_stage(Pipeline& pipeline, int warpgroup, int first_staged,
                        Accumulators (&accum)[TILES]) {
  auto weights = per_tile(warpgroup, [&](int own) {
    const DequantParams* staged = scale_buffer<DequantParams>(own) + first_staged * WARPGROUP_N;
    return Dequantizer<Way>{pipeline, own, staged};
  });
#pragma unroll
  for (int first = 0; first < MMAS_PER_STAGE; first += MMAS_PER_GROUP) {
    Accumulators unscaled[TILES];
    int excess[TILES][2];
#pragma unroll
    for (int i = first; i < first + MMAS_PER_GROUP; ++i) {
      u32 fragments[TILES][4];
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        weights[t].load(i);
        if (IS_UNUSUAL && i == first) {
          excess[t][0] = downscale(weights[t].params[0]);
          excess[t][1] = downscale(weights[t].params[1]);
          rescale_accumulators(accum[t], -excess[t][0], -excess[t][1]);
        }
        weights[t].fill(i, fragments[t]);
      }
      mma_step(pipeline, warpgroup, i, fragments, Way::SCALES_ACCUMULATORS ? unscaled : accum);
    }
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      if (IS_UNUSUAL) rescale_accumulators(accum[t], excess[t][0], excess[t][1]);
#pragma unroll
      for (int j = 0; Way::SCALES_ACCUMULATORS && j < WARPGROUP_M / 2; ++j) {
        const float scale = __uint_as_float(weights[t].params[j / 2 % 2].scale);
        accum[t].at[j] = fmaf(unscaled[t].at[j], scale, accum[t].at[j]);
      }
    }
  }
}

template <class Way, bool IS_UNUSUAL>
FUNCTION void mma_k_tiles(int k_tiles, int warpgroup, Pipeline& pipeline,
                          Accumulators (&accum)[TILES]) {
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    pipeline.advance();
    mma_stage<Way, IS_UNUSUAL>(pipeline, warpgroup, k_tile * GROUPS_PER_STAGE, accum);
  }
}

// The scales and zero points of all a warpgroup's tiles.
struct ScaleLoaders {
  ScaleLoader of[TILES];

  METHOD void load(const Args& args, const Tile& tile, int warpgroup, int k_tile) {
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      of[t].warpgroup = role(warpgroup, t);
      of[t].load(args, tile_of(tile, role(warpgroup, t)), k_tile);
    }
  }

  template <class Way> METHOD bool stage(const Args& args, const Tile& tile, int k_tile) const {
    bool is_taken = true;
#pragma unroll
    for (const ScaleLoader& own : of)
      is_taken &= own.stage<Way>(args, tile_of(tile, own.warpgroup), k_tile,
                                 scale_buffer<DequantParams>(own.warpgroup));
    return is_taken;
  }
};

FUNCTION void mainloop(const Args& args, const Tile& tile, int warpgroup, Pipeline& pipeline,
                       Accumulators (&accum)[TILES]) {
  if (!SCALED) return mma_k_tiles<Usual, false>(args.k_tiles, warpgroup, pipeline, accum);
  ScaleLoaders loaders;
  if (LOADS_SCALES_AHEAD) loaders.load(args, tile, warpgroup, 0);
#pragma unroll 1
  for (int k_tile = 0; k_tile < args.k_tiles; k_tile += SCALE_K_TILES) {
    const int k_tiles = min(SCALE_K_TILES, args.k_tiles - k_tile);
    if (!LOADS_SCALES_AHEAD) loaders.load(args, tile, warpgroup, k_tile);
    if (k_tile) __syncthreads();  // The last scales are about to be overwritten.
    // The barrier at the start of the next k-tile also makes the scales visible.
    const bool is_taken = loaders.stage<Usual>(args, tile, k_tile);
    const bool is_unusual = !Usual::TAKES_ALL && __syncthreads_or(!is_taken);
    if (__builtin_expect(DEQUANTIZES_PAIRS && is_unusual, false))
      loaders.stage<InSingles>(args, tile, k_tile);
    if (LOADS_SCALES_AHEAD && k_tile + k_tiles < args.k_tiles)
      loaders.load(args, tile, warpgroup, k_tile + k_tiles);
    if (__builtin_expect(is_unusual, false))
      mma_k_tiles<InSingles, true>(k_tiles, warpgroup, pipeline, accum);
    else mma_k_tiles<Usual, false>(k_tiles, warpgroup, pipeline, accum);
  }
#pragma unroll
  for (int t = 0; HEADROOM && t < TILES; ++t) rescale_accumulators(accum[t], HEADROOM, HEADROOM);
}
