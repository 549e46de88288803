// The direct mainloop accumulates in the tensor cores over the whole of K. It serves integers,
// 16-bit floats, and fp8 with relaxed accumulation.
//
// A zero point on one operand multiplies the other operand's sums along K. The consumers compute
// those sums while they would otherwise wait for the tensor cores.

#if WEIGHTS_IN_REGISTERS || COLUMN_SUMS
// Loads the A fragments of MMAS of a stage's wgmmas, from `first` on, and adds them to the column
// sums.
template <int MMAS>
FUNCTION void load_fragments(const Pipeline& pipeline, int warpgroup, int first, u32 (&to)[MMAS][4],
                             ZeroPointSums& sums) {
  const Widener<MMAS> widener(pipeline, warpgroup, first);
#pragma unroll
  for (int i = 0; i < MMAS; ++i) {
    widener.fill(i, {encode_zero_point(0), encode_zero_point(0)}, to[i]);
    if (COLUMN_SUMS) add_column_sums(to[i], sums.columns);
  }
}
#endif

// Starts the wgmmas of one stage, and returns while they run.
FUNCTION void mma_stage(const Tile& tile, bool first, int warpgroup, Pipeline& pipeline,
                        Accumulators& accum) {
  const auto src = pipeline.descriptor<SRC_ROW_BYTES>(src_offset(0));
  pipeline.consumer_wait();
#if WEIGHTS_IN_REGISTERS
  // wgmma takes the weights from registers if they are widened or transposed there, or if the tile
  // is so short that shared memory has no bandwidth to read them twice. Half of a stage is
  // multiplied while the next half is loaded.
  constexpr int HALF_MMAS = MMAS_PER_STAGE / 2;
#pragma unroll
  for (int start = 0; start < MMAS_PER_STAGE; start += HALF_MMAS) {
    u32 weights[HALF_MMAS][4];
    load_fragments(pipeline, warpgroup, start, weights, accum.sums);
    fence_operand(weights);
    warpgroup_arrive();
#pragma unroll
    for (int i = start; i < start + HALF_MMAS; ++i)
      wgmma(Rows<BLOCK_M>(), accum.at, weights[i - start], src + src_mma_offset(i),
            i > 0 || !first);
    warpgroup_commit_batch();
    warpgroup_wait<1>();
    if (start == 0 && !first) pipeline.consumer_release_previous();
  }
#else
  const GmmaDescriptor weights = pipeline.descriptor(weights_offset(0, warpgroup));
  with_height<BLOCK_M>(tile.rows(), [&](auto height) {
    warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < MMAS_PER_STAGE; ++i)
      wgmma(height, accum.at, weights + weights_mma_offset(i), src + src_mma_offset(i),
            i > 0 || !first);
    warpgroup_commit_batch();
  });
  warpgroup_wait<1>();
  if (!first) pipeline.consumer_release_previous();
#if COLUMN_SUMS
#pragma unroll
  for (int i = 0; i < MMAS_PER_STAGE; ++i) {
    u32 unused[1][4];
    load_fragments(pipeline, warpgroup, i, unused, accum.sums);
  }
#endif
#endif
  if (ROW_SUMS) add_row_sums(pipeline, warpgroup, accum.sums);
  pipeline.advance();
}

// The first `started` of the tile's k-tiles have been issued already.
FUNCTION void mainloop(const Args&, const Tile& tile, int warpgroup, Pipeline& pipeline,
                       Accumulators& accum, int started = 0) {
  const int k_tiles = tile.k_tile_end - tile.k_tile;
#pragma unroll 1
  for (int k_tile = started; k_tile < k_tiles; ++k_tile)
    mma_stage(tile, k_tile == 0, warpgroup, pipeline, accum);
  warpgroup_wait<0>();
  fence_operand(accum.at);
  if (k_tiles > 0) pipeline.consumer_release_previous();
}
