// The main loop for sums that may stay in the matrix units for the whole of K: integers, 16-bit
// floats, and fp8 under relaxed accumulation.

// The total of some 16-byte pieces of one row of an atom, in whatever order the swizzle left them.
// Neighbouring threads start at different pieces, to keep to different banks.
template <bool SIGNED, int PIECES> FUNCTION int byte_total(const u8* row, u32 first) {
  constexpr u32 ONES = 0x01010101;
  int totals[4] = {};  // apart, so that no addition waits for the one before
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    const auto piece = reinterpret_cast<const Words<4>*>(row)[(first + i) % (ATOM_BYTES / 16)];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      totals[j] = SIGNED ? __dp4a(int(piece.at[j]), int(ONES), totals[j])
                         : __dp4a(piece.at[j], ONES, u32(totals[j]));
  }
  return totals[0] + totals[1] + totals[2] + totals[3];
}

// A zero point on one operand multiplies the totals of the other. The consumers have nothing else
// to do while the matrix units work, so they add those up from the stage.
FUNCTION void add_totals(const Ring& ring, int warpgroup, Totals& totals) {
  const int thread = threadIdx.x % WARPGROUP;
#pragma unroll
  for (int atom = 0; atom < ATOMS; ++atom) {
    if (COLUMN_TOTALS) {
      const u8* column = ring.weights(atom, warpgroup) + thread / 2 * ATOM_BYTES;
      const int first = thread / 2 + thread % 2 * 4;
      totals.half_column += byte_total<WEIGHTS_SIGNED, 4>(column, first);
    }
#pragma unroll
    for (int i = 0; i < Totals::ROWS; ++i) {
      const int row = thread + i * WARPGROUP;
      if (ROW_TOTALS && row < TILE_ROWS)
        totals.rows[i] += byte_total<SRC_SIGNED, 8>(ring.src(atom, row), row);
    }
  }
  if (COLUMN_TOTALS || ROW_TOTALS) __syncwarp();
}

// Starts the wgmmas of one stage, and returns while they run.
FUNCTION void multiply_step(bool first, int warpgroup, Ring& ring, Sums& sums) {
  const u64 weights = matrix_descriptor(address_of(ring.weights(0, warpgroup)));
  const u64 src = matrix_descriptor(address_of(ring.src(0)));
  ring.wait_filled();
  mma_begin();
#pragma unroll
  for (int i = 0; i < ATOMS * ATOM_MMAS; ++i)
    mma(sums.at, weights + weights_shift(i), src + src_shift(i), i > 0 || !first);
  mma_commit();
  mma_wait<1>();
  if (!first) Ring::release(ring.previous());
  add_totals(ring, warpgroup, sums.totals);
  ring.advance();
}

// `started` of the tile's steps are under way already.
FUNCTION void multiply(const Args&, const Tile& tile, int warpgroup, Ring& ring, Sums& sums,
                       int started = 0) {
  const int steps = tile.step_end - tile.step;
#pragma unroll 1
  for (int step = started; step < steps; ++step) multiply_step(step == 0, warpgroup, ring, sums);
  mma_wait<0>();
  pin(sums.at);
  if (steps > 0) Ring::release(ring.previous());
}
