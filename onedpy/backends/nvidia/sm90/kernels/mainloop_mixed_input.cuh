// The mixed-input mainloop multiplies a 16-bit float src by narrower weights. dequantize.cuh
// converts the weights in registers, from where they go to the tensor cores as A fragments.

#if USES_MMA_SYNC
// With few rows, a wgmma costs as much as dequantising its fragment, and the two do not overlap.
// mma.sync takes the same fragment and has the same accumulator layout, for eight rows at a time.
constexpr int MMA_SYNC_ROWS = 8;

// Loads the B fragments of eight rows of src, for a stage's MMAs `i` and `i + 1`.
FUNCTION void load_rows(const Pipeline& pipeline, int warpgroup, int i, int first_row,
                        u32 (&to)[4]) {
  const u32 lane = threadIdx.x % WARP_SIZE,
            row = src_offset(i / MMAS_PER_ATOM, first_row + lane % 8, warpgroup);
  ldmatrix_x4(to, pipeline.address(row + swizzled(i % MMAS_PER_ATOM * 2 + lane / 8, lane)));
}

FUNCTION void mma_stage(const Pipeline& pipeline, Dequantizer<Usual> weights, Accumulators& accum) {
  constexpr bool SCALES_ACCUMULATORS = Usual::SCALES_ACCUMULATORS;
  constexpr int PARTS = BLOCK_M / MMA_SYNC_ROWS;
  // Each chain of MMAs has accumulators of its own, so that it need not wait for the chain before.
  constexpr int MAX_CHAIN_K = 2 * SWIZZLE_K;
  constexpr int MMAS_PER_CHAIN =
      (SCALES_ACCUMULATORS && GROUP_K < MAX_CHAIN_K ? GROUP_K : MAX_CHAIN_K) / MMA_K;
  u32 src[PARTS][4], fragment[4];
  pipeline.consumer_wait();
#pragma unroll
  for (int first = 0; first < MMAS_PER_STAGE; first += MMAS_PER_CHAIN) {
    float chain[PARTS * 4] = {};
#pragma unroll
    for (int i = first; i < first + MMAS_PER_CHAIN; ++i) {
      weights.next(i, fragment);
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        if (i % 2 == 0) load_rows(pipeline, weights.warpgroup, i, part * MMA_SYNC_ROWS, src[part]);
        mma_halves(chain + part * 4, fragment, src[part][i % 2 * 2], src[part][i % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int j = 0; j < PARTS * 4; ++j) {
      const float scale =
          SCALES_ACCUMULATORS ? __uint_as_float(weights.params[j / 2 % 2].scale) : 1.0f;
      accum.at[j] = fmaf(chain[j], scale, accum.at[j]);
    }
  }
  __syncwarp();
  pipeline.consumer_release(pipeline.stage);
}

FUNCTION void mma_k_tiles(const Tile&, int k_tiles, int warpgroup, const DequantParams* staged,
                          Pipeline& pipeline, Accumulators& accum) {
#pragma unroll 1
  for (int i = 0; i < k_tiles; ++i, pipeline.advance())
    mma_stage(pipeline, {pipeline, warpgroup, staged + i * GROUPS_PER_STAGE * WARPGROUP_N}, accum);
}

// Issues a stage's `i`th MMA, and waits for it.
FUNCTION void mma_and_wait(const Pipeline& pipeline, int warpgroup, int i, u32 (&fragment)[4],
                           Accumulators& accum) {
#pragma unroll
  for (int row = 0; row < BLOCK_M; row += MMA_SYNC_ROWS) {
    u32 src[4];
    load_rows(pipeline, warpgroup, i - i % 2, row, src);
    mma_halves(accum.at + row / 2, fragment, src[i % 2 * 2], src[i % 2 * 2 + 1]);
  }
}
#else
// Half of a stage is multiplied while the next half is dequantised.
constexpr int HALF_MMAS = MMAS_PER_STAGE / 2;

template <class Height>
FUNCTION void mma_stage(Height height, const Pipeline& pipeline, Dequantizer<Usual> weights,
                        bool first, u32 (&fragments)[2][HALF_MMAS][4], Accumulators& accum) {
  const GmmaDescriptor src = pipeline.descriptor(src_offset(0, 0, weights.warpgroup));
  pipeline.consumer_wait();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto& ready = fragments[half];
#pragma unroll
    for (int j = 0; j < HALF_MMAS; ++j) weights.next(half * HALF_MMAS + j, ready[j]);
    fence_operand(ready);
    warpgroup_arrive();
#pragma unroll
    for (int j = 0; j < HALF_MMAS; ++j)
      wgmma(height, accum.at, ready[j], src + src_mma_offset(half * HALF_MMAS + j), true);
    warpgroup_commit_batch();
    warpgroup_wait<1>();
    if (half == 0 && !first) pipeline.consumer_release_previous();
  }
}

FUNCTION void mma_k_tiles(const Tile& tile, int k_tiles, int warpgroup, const DequantParams* staged,
                          Pipeline& pipeline, Accumulators& accum) {
  with_height<BLOCK_M>(tile.rows(), [&](auto height) {
    u32 fragments[2][HALF_MMAS][4];
    fence_operand(accum.at);
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, pipeline.advance()) {
      const Dequantizer<Usual> weights{pipeline, warpgroup,
                                       staged + i * GROUPS_PER_STAGE * WARPGROUP_N};
      mma_stage(height, pipeline, weights, i == 0, fragments, accum);
    }
    warpgroup_wait<0>();
    fence_operand(accum.at);
  });
  pipeline.consumer_release_previous();
}

// Issues a stage's `i`th MMA, and waits for it.
FUNCTION void mma_and_wait(const Pipeline& pipeline, int warpgroup, int i, u32 (&fragment)[4],
                           Accumulators& accum) {
  const GmmaDescriptor src = pipeline.descriptor(src_offset(0, 0, warpgroup));
  fence_operand(fragment);
  fence_operand(accum.at);
  warpgroup_arrive();
  wgmma(Rows<BLOCK_M>(), accum.at, fragment, src + src_mma_offset(i), true);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  fence_operand(accum.at);
}
#endif

// Handles the rare k-tiles with a scale or a zero point that the usual way does not take. Where
// weights could overflow f16, a thread scales them down for the length of a group, and likewise the
// accumulators of the same two columns, which are its own. That is exact, so groups that are not
// unusual themselves give the same bits as in the wgmmas of `mma_k_tiles`.
FUNCTION void mma_unusual_k_tiles(int k_tiles, int warpgroup, const DequantParams* staged,
                                  Pipeline& pipeline, Accumulators& accum) {
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile, pipeline.advance()) {
    Dequantizer<InSingles> weights{pipeline, warpgroup,
                                   staged + k_tile * GROUPS_PER_STAGE * WARPGROUP_N};
    int excess[2];
    pipeline.consumer_wait();
#pragma unroll
    for (int i = 0; i < MMAS_PER_STAGE; ++i) {
      weights.load(i);
      if (i % MMAS_PER_GROUP == 0) {
        excess[0] = downscale(weights.params[0]), excess[1] = downscale(weights.params[1]);
        rescale_accumulators(accum, -excess[0], -excess[1]);
      }
      u32 fragment[4];
      weights.fill(i, fragment);
      mma_and_wait(pipeline, warpgroup, i, fragment, accum);
      if ((i + 1) % MMAS_PER_GROUP == 0) rescale_accumulators(accum, excess[0], excess[1]);
    }
    __syncwarp();
    pipeline.consumer_release(pipeline.stage);
  }
}

FUNCTION void mainloop(const Args& args, const Tile& tile, int warpgroup, Pipeline& pipeline,
                       Accumulators& accum) {
  constexpr bool CHECKS_SCALES = SCALED && !Usual::TAKES_ALL;
  DequantParams* staged = epilogue_buffer<DequantParams>(warpgroup);
  ScaleLoader loader{warpgroup};
  if (SCALED && tile.k_tile < tile.k_tile_end) loader.load(args, tile, tile.k_tile);
#pragma unroll 1
  for (int k_tile = tile.k_tile; k_tile < tile.k_tile_end;) {
    const int k_tiles =
        SCALED ? min(SCALE_K_TILES, tile.k_tile_end - k_tile) : tile.k_tile_end - k_tile;
    // Next to the unusual loop, a loop that might not run makes ptxas serialise all wgmmas.
    if (CHECKS_SCALES) __builtin_assume(k_tiles > 0);
    bool is_unusual = false;
    if (SCALED) {
      const bool is_taken = loader.stage<Usual>(args, tile, k_tile, staged);
      // The vote tells the compiler that the warp agrees, which keeps the pipeline in uniform
      // registers.
      if (CHECKS_SCALES) is_unusual = __any_sync(~0u, any_in_warpgroup(!is_taken, warpgroup));
      else sync_warpgroup(warpgroup);
      if (__builtin_expect(DEQUANTIZES_PAIRS && is_unusual, false)) {
        loader.stage<InSingles>(args, tile, k_tile, staged);
        sync_warpgroup(warpgroup);
      }
      if (k_tile + k_tiles < tile.k_tile_end) loader.load(args, tile, k_tile + k_tiles);
    }
    if (__builtin_expect(is_unusual, false))
      mma_unusual_k_tiles(k_tiles, warpgroup, staged, pipeline, accum);
    else mma_k_tiles(tile, k_tiles, warpgroup, staged, pipeline, accum);
    k_tile += k_tiles;
    // The next scales, or the epilogue, will overwrite the buffer.
    if (SCALED) sync_warpgroup(warpgroup);
  }
  if (HEADROOM) rescale_accumulators(accum, HEADROOM, HEADROOM);
}
