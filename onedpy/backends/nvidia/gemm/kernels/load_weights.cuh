// Loads a thread's weights from a stage, for the mainloops that give them to the tensor cores from
// registers. A fragment's even registers belong to the thread's first column, and its odd ones to
// the second.
//
// gemm/architecture.py packs weights so that one 16-byte load brings the words of several MMAs.
// Plain weights are rearranged into the same words. That costs time, but less than a copy of them
// would. Weights that need no conversion come by ldmatrix.

constexpr int LOAD_WORDS = 4;
constexpr int MMA_WORDS = WEIGHT_BITS / SRC_BYTES / 2;
constexpr int MMAS_PER_LOAD = LOAD_WORDS / MMA_WORDS;
// Flipping the top bit of a signed integer makes it unsigned, and larger by BIAS.
constexpr int BIAS = WEIGHTS_SIGNED ? 1 << (WEIGHT_BITS - 1) : 0;
constexpr u32 LOW_NIBBLES = 0x0f * EACH_BYTE;

FUNCTION constexpr float two_to(int exponent) {
  return __builtin_bit_cast(float, (127 + exponent) << 23);
}

#if PACKED_WEIGHTS
// Loads this thread's weights for MMAS of a stage's MMAs, from the `i`th on, within one box.
template <int MMAS>
FUNCTION Words<MMAS * MMA_WORDS> load_weights(const Pipeline& pipeline, int warpgroup, int i) {
  const u32 word = threadIdx.x % WARPGROUP_SIZE * LOAD_WORDS + i % MMAS_PER_LOAD * MMA_WORDS;
  return pipeline.load<Words<MMAS * MMA_WORDS>>(weights_offset(i / MMAS_PER_LOAD, warpgroup) +
                                                word * sizeof(u32));
}
#else
// A warp's 16 columns of plain weights, from the start of one of a stage's MMAs on.
struct PlainWeights {
  const Pipeline& pipeline;
  int warpgroup, first_k;

  METHOD u32 offset(u32 k, u32 column) const {
    k += first_k % WEIGHT_BOX_K, column += threadIdx.x % WARPGROUP_SIZE / WARP_SIZE * 16;
    const u32 byte = WEIGHTS_N_MAJOR ? k * WEIGHT_ROW_BYTES + column * WEIGHT_BITS / 8
                                     : column * WEIGHT_ROW_BYTES + k * WEIGHT_BITS / 8;
    return weights_offset(first_k / WEIGHT_BOX_K, warpgroup) + place_in_weights(byte);
  }
  template <class T> METHOD T at(u32 k, u32 column) const {
    return pipeline.load<T>(offset(k, column));
  }
  METHOD u32 address(u32 k, u32 column) const { return pipeline.address(offset(k, column)); }
};

#if WEIGHTS_N_MAJOR
// A thread's two columns are neighbours, so two 4-bit weights at one K are a byte of its words.
// 8-bit weights come by a transposing ldmatrix, two columns by two of K in each register.
constexpr int PLAIN_MMAS = WEIGHT_BITS == 8 ? MMAS_PER_LOAD : 1;

FUNCTION void load_plain(PlainWeights weights, u32* words) {
  const u32 lane = threadIdx.x % WARP_SIZE, column = lane / 4 * 2, k = lane % 4 * (4 / SRC_BYTES);
  u32 loaded[4];
  if (WEIGHT_BITS == 16) {
    ldmatrix_x4_transposed(reinterpret_cast<u32(&)[4]>(*words),
                           weights.address(lane % 8 + lane / 16 * 8, lane & 8));
  } else if (WEIGHT_BITS == 4) {
#pragma unroll
    for (int i = 0; i < MMA_WORDS; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        loaded[j] = weights.at<u8>(k + (SRC_BYTES == 1 ? 16 * i + j : j % 2 * 8 + j / 2), column);
      words[i] = __byte_perm(loaded[0] + (loaded[1] << 8), loaded[2] + (loaded[3] << 8), 0x5410);
    }
  } else if (SRC_BYTES == 2) {
    ldmatrix_x4_transposed(loaded, weights.address(lane, 0));
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __byte_perm(loaded[i], 0, 0x3120);
  } else {  // Of each four rows, an even matrix has the first two and an odd matrix the others.
    ldmatrix_x4_transposed(loaded, weights.address(lane & 17 | (lane & 6) << 1 | lane >> 2 & 2, 0));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = __byte_perm(loaded[i & 2], loaded[i | 1], i % 2 ? 0x7531 : 0x6420);
  }
}
#else
constexpr int PLAIN_MMAS = 1;

// Each byte of `columns` has two of K in one column. Each byte of the result has one of K in both.
FUNCTION uint2 transpose_nibbles(const u32 (&columns)[2]) {
  return {and_xor(columns[0] ^ columns[1] << 4, LOW_NIBBLES, columns[1] << 4),
          and_xor(columns[0] >> 4 ^ columns[1], LOW_NIBBLES, columns[1])};
}

FUNCTION void load_plain(PlainWeights weights, u32* words) {
  const u32 lane = threadIdx.x % WARP_SIZE, column = lane / 4, k = lane % 4 * (4 / SRC_BYTES);
  if (WEIGHT_BITS == 8 * SRC_BYTES) {
    ldmatrix_x4(reinterpret_cast<u32(&)[4]>(*words),
                weights.address((lane & 16) / SRC_BYTES, lane % 16));
  } else if (WEIGHT_BITS == 8) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      words[half] = __byte_perm(weights.at<u16>(k + 8 * half, column),
                                weights.at<u16>(k + 8 * half, column + 8), 0x5410);
  } else {
    u32 columns[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (SRC_BYTES == 1) {
        columns[i] = __byte_perm(weights.at<u16>(k, column + 8 * i),
                                 weights.at<u16>(k + 16, column + 8 * i), 0x5410);
      } else {
        const auto halves = weights.at<Words<2>>(0, column + 8 * i);
        columns[i] = __byte_perm(halves.at[0], halves.at[1], 0x40 + lane % 4 * 0x11);
      }
    }
    const uint2 both = transpose_nibbles(columns);
    words[0] = __byte_perm(both.x, both.y, SRC_BYTES == 1 ? 0x5140 : 0x5410);
    if (SRC_BYTES == 1) words[1] = __byte_perm(both.x, both.y, 0x7362);
  }
}
#endif

template <int MMAS>
FUNCTION Words<MMAS * MMA_WORDS> load_weights(const Pipeline& pipeline, int warpgroup, int first) {
  static_assert(MMAS % PLAIN_MMAS == 0, "a load must not be divided");
  Words<MMAS * MMA_WORDS> words;
#pragma unroll
  for (int i = 0; i < MMAS; i += PLAIN_MMAS)
    load_plain({pipeline, warpgroup, (first + i) * MMA_K}, words.at + i * MMA_WORDS);
  return words;
}
#endif
