// What all the mainloops that convert weights in registers share.
//
// sm90/architecture.py packs the weights in boxes, so that one 16-byte load gives a thread its A
// fragments for several MMAs. A fragment's even registers belong to the thread's first column, and
// its odd ones to the second.
//
// Only about one instruction in four cycles issues beside a wgmma for free, so each one counts.

constexpr int BOX_WORDS = 4;
constexpr int MMA_WORDS = WEIGHT_BITS / SRC_BYTES / 2;
constexpr int MMAS_PER_BOX = BOX_WORDS / MMA_WORDS;
// Flipping the top bit of a signed integer makes it unsigned, and larger by BIAS.
constexpr int BIAS = WEIGHTS_SIGNED ? 1 << (WEIGHT_BITS - 1) : 0;

// Loads this thread's weights for MMAS of a stage's MMAs, from the `i`th on, within one box.
template <int MMAS>
FUNCTION Words<MMAS * MMA_WORDS> load_packed(const Pipeline& pipeline, int warpgroup, int i) {
  const u32 word = threadIdx.x % WARPGROUP_SIZE * BOX_WORDS + i % MMAS_PER_BOX * MMA_WORDS;
  return pipeline.load<Words<MMAS * MMA_WORDS>>(weights_offset(i / MMAS_PER_BOX, warpgroup) +
                                                word * sizeof(u32));
}

// Computes (a & b) ^ c in one lop3, which the compiler does not use when b and c are both
// constants.
FUNCTION u32 and_xor(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

FUNCTION constexpr float two_to(int exponent) {
  return __builtin_bit_cast(float, (127 + exponent) << 23);
}
