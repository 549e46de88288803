// Widens 4-bit integer weights in registers, exactly, into A fragments for an 8-bit src.
//
// A word of packed weights gives two registers: its low nibbles belong to the thread's first
// column, and its high nibbles to the second.

constexpr u32 EACH_BYTE = 0x01010101, LOW_NIBBLES = 0x0f * EACH_BYTE, SIGNS = 0x80 * EACH_BYTE;
// A signed nibble keeps its sign if it stays in the high half of its byte, and so is 16 times too
// large. The scales make up for that.
constexpr bool KEEPS_HIGH = SRC_INTEGER && WEIGHTS_SIGNED && SCALED && !SUBTRACTS_ZERO_POINTS;
// The e4m3 codes 0 to 15 stand for those same numbers times 2^-9, as subnormals and their sequel.
constexpr float WIDENED_SCALE = !SRC_INTEGER ? two_to(9) : KEEPS_HIGH ? two_to(-4) : 1.0f;

// A zero point within the weights' own range, as `widen` takes it.
FUNCTION u32 encode_zero_point(int zero) {
  return (SRC_INTEGER ? 0x80 - BIAS - zero : BIAS + zero) * EACH_BYTE;
}

// Returns one column's four weights of a word, less their zero point.
FUNCTION u32 widen(u32 word, int column, u32 zero) {
  if (KEEPS_HIGH) return word << 4 * (1 - column) & ~LOW_NIBBLES;
  const u32 codes = and_xor(word >> 4 * column, LOW_NIBBLES, BIAS * EACH_BYTE);
  if (!WEIGHTS_SIGNED && !SUBTRACTS_ZERO_POINTS) return codes;
  // In both forms, the 0x80 that is added to each byte keeps it from borrowing from the next.
  if (SRC_INTEGER) return (codes + zero) ^ SIGNS;
  return and_xor(zero + ~SIGNS - codes, SIGNS, __vabsdiffu4(codes, zero));
}

// A thread's weights for MMAS of a stage's MMAs, from `first` on. They are all loaded at once,
// since no load can move ahead of a wgmma.
template <int MMAS> class Widener {
 public:
  METHOD Widener(const Pipeline& pipeline, int warpgroup, int first) {
#pragma unroll
    for (int i = 0; i < MMAS; i += STEP)
      loaded[i / STEP] = load_packed<STEP>(pipeline, warpgroup, first + i);
  }

  // `i` counts from `first`, and `zeros` has the encoded zero points of the thread's two columns.
  METHOD void fill(int i, const u32 (&zeros)[2], u32 (&fragment)[4]) const {
#pragma unroll
    for (int r = 0; r < 4; ++r)
      fragment[r] = widen(loaded[i / STEP].at[i % STEP * MMA_WORDS + r / 2], r % 2, zeros[r % 2]);
  }

 private:
  static constexpr int STEP = MMAS < MMAS_PER_BOX ? MMAS : MMAS_PER_BOX;
  Words<STEP * MMA_WORDS> loaded[MMAS / STEP];
};
