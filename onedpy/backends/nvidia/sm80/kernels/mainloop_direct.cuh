// The direct mainloop accumulates in the tensor cores over the whole of K. It serves integers,
// 16-bit floats, and fp8 with relaxed accumulation.
//
// A zero point on one operand multiplies the other operand's sums along K, which are kept too.

FUNCTION void mainloop(const Args& args, const Tile&, int warpgroup, Pipeline& pipeline,
                       Accumulators (&accum)[TILES]) {
#pragma unroll 1
  for (int k_tile = 0; k_tile < args.k_tiles; ++k_tile) {
    pipeline.advance();
#pragma unroll
    for (int first = 0; first < MMAS_PER_STAGE; first += MMAS_PER_LOAD) {
      u32 weights[MMAS_PER_LOAD][TILES][4];
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        const Widener<MMAS_PER_LOAD> widener(pipeline, role(warpgroup, t), first);
#pragma unroll
        for (int i = 0; i < MMAS_PER_LOAD; ++i) {
          widener.fill(i, {encode_zero_point(0), encode_zero_point(0)}, weights[i][t]);
          if (COLUMN_SUMS) add_column_sums(weights[i][t], accum[t].sums.columns);
        }
      }
#pragma unroll
      for (int i = 0; i < MMAS_PER_LOAD; ++i)
        mma_step(pipeline, warpgroup, first + i, weights[i], accum);
    }
    if (ROW_SUMS) add_row_sums(pipeline, warpgroup, accum[0].sums);
  }
  // A warpgroup's tiles have the same rows.
  constexpr int ROWS = ZeroPointSums::ROWS;
#pragma unroll
  for (int i = ROWS; i < TILES * ROWS; ++i)
    accum[i / ROWS].sums.rows[i % ROWS] = accum[0].sums.rows[i % ROWS];
}
