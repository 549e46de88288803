// Makes A fragments in registers, exactly. 4-bit integers are widened for an 8-bit src, and weights
// as wide as src pass through.
//
// A word of 4-bit weights gives two registers: its low nibbles belong to the thread's first column,
// and its high nibbles to the second.

// A signed nibble keeps its sign if it stays in the high half of its byte, and so is 16 times too
// large. The scales make up for that.
constexpr bool KEEPS_HIGH =
    WIDENS && SRC_INTEGER && WEIGHTS_SIGNED && SCALED && !SUBTRACTS_ZERO_POINTS;
// The e4m3 codes 0 to 15 stand for those same numbers times 2^-9, as subnormals and their sequel.
constexpr float WIDENED_SCALE = WIDENS && !SRC_INTEGER ? two_to(9) : KEEPS_HIGH ? two_to(-4) : 1.0f;
constexpr bool FRAGMENTS_SIGNED = WIDENS || WEIGHTS_SIGNED || SUBTRACTS_ZERO_POINTS;

// An 8-bit weight less its zero point does not fit a byte. So both become signed, and a second MMA
// adds the negated zero point.
constexpr bool ADDS_ZERO_POINTS = SUBTRACTS_ZERO_POINTS && !WIDENS;
// These are the zero points that can be subtracted in either way.
constexpr int LOWEST_ZERO = ADDS_ZERO_POINTS - BIAS;
constexpr int HIGHEST_ZERO = LOWEST_ZERO + (1 << WEIGHT_BITS) - 1;

// One of those zero points, as `widen` or the second MMA takes it.
FUNCTION u32 encode_zero_point(int zero) {
  return u8(SRC_INTEGER ? 0x80 - BIAS - zero : BIAS + zero) * EACH_BYTE;
}

// Returns one column's four weights of a word, less their zero point.
FUNCTION u32 widen(u32 word, int column, u32 zero) {
  if (!WIDENS) return ADDS_ZERO_POINTS && !WEIGHTS_SIGNED ? word ^ SIGNS : word;
  if (KEEPS_HIGH) return word << 4 * (1 - column) & ~LOW_NIBBLES;
  const u32 codes = and_xor(word >> 4 * column, LOW_NIBBLES, BIAS * EACH_BYTE);
  if (!WEIGHTS_SIGNED && !SUBTRACTS_ZERO_POINTS) return codes;
  // In both forms, the 0x80 that is added to each byte keeps it from borrowing from the next.
  if (SRC_INTEGER) return (codes + zero) ^ SIGNS;
  return and_xor(zero + ~SIGNS - codes, SIGNS, __vabsdiffu4(codes, zero));
}

// Adds a fragment to this thread's part of its two columns' sums along K.
FUNCTION void add_column_sums(const u32 (&fragment)[4], int (&sums)[2]) {
#pragma unroll
  for (int r = 0; r < 4; ++r) sums[r % 2] = add_bytes<FRAGMENTS_SIGNED>(fragment[r], sums[r % 2]);
}

// A thread's weights for MMAS of a stage's MMAs, from `first` on. They are all loaded at once,
// since no load can move ahead of a wgmma.
template <int MMAS> class Widener {
 public:
  METHOD Widener(const Pipeline& pipeline, int warpgroup, int first) {
#pragma unroll
    for (int i = 0; i < MMAS; i += STEP)
      loaded[i / STEP] = load_weights<STEP>(pipeline, warpgroup, first + i);
  }

  // `i` counts from `first`, and `zeros` has the encoded zero points of the thread's two columns.
  METHOD void fill(int i, const u32 (&zeros)[2], u32 (&fragment)[4]) const {
    const u32* words = loaded[i / STEP].at + i % STEP * MMA_WORDS;
#pragma unroll
    for (int r = 0; r < 4; ++r) fragment[r] = widen(words[r * MMA_WORDS / 4], r % 2, zeros[r % 2]);
  }

 private:
  static constexpr int STEP = MMAS < MMAS_PER_LOAD ? MMAS : MMAS_PER_LOAD;
  Words<STEP * MMA_WORDS> loaded[MMAS / STEP];
};
