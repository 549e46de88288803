// Brings the mixed-input mainloop's scales and zero points to the threads that dequantise with
// them, through shared memory.

static_assert(!SCALED || STAGED_GROUPS * WARPGROUP_N * sizeof(DequantParams) <= SCALE_BUFFER_BYTES,
              "the staged scales must fit");

// A thread reads its two columns at once.
struct alignas(16) ColumnPair {
  DequantParams first, second;
};

// Each warp's pairs are in a different order, so that the threads that stage them use other banks.
FUNCTION u32 swizzled_slot(u32 slot) { return slot ^ slot / 16 * 2; }

// A thread's part of the scales and zero points, which are loaded one round ahead.
struct ScaleLoader {
  int warpgroup;
  Run<WeightsScales> scales;
  Run<WeightsZeros> zeros;

  METHOD void load(const Args& args, const Tile& tile, int k_tile) {
    const Coord start = run_start(args, tile, warpgroup, k_tile);
    scales.load(args, start), zeros.load(args, start);
  }

  // Writes them to shared memory, and returns whether this way of dequantising takes them all.
  template <class Way>
  METHOD bool stage(const Args& args, const Tile& tile, int k_tile, DequantParams* staged) const {
    const Coord start = run_start(args, tile, warpgroup, k_tile);
    DequantParams params[RUN];
    float largest_scale = 0.0f, largest_zero = 0.0f;
    u32 largest_code = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const u32 code = scales.code(args, start, i);
      const float scale = WeightsScales::decode(code), zero = zeros.value(args, start, i);
      if (Way::TAKES_EXPONENTS) params[i] = params_of_exponent(code);
      else params[i] = Way::params(scale, zero, run_slot(i) % 2);
      largest_code = max(largest_code, code);
      largest_scale = fmaxf(largest_scale, fabsf(scale));
      largest_zero = fmaxf(largest_zero, fabsf(zero));
    }
    staged += run_group() * WARPGROUP_N;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      DequantParams* to = staged + (swizzled_slot(run_slot(0)) ^ interleaved(i));
      if constexpr (RUN <= COLUMN_STEP) *to = params[i];
      else if (interleaved(i) % 2 == 0)
        *reinterpret_cast<ColumnPair*>(to) = {params[i], params[(i + COLUMN_STEP) % RUN]};
    }
    if (Way::TAKES_EXPONENTS) return largest_code <= LARGEST_EXPONENT;
    return Way::takes(largest_scale, largest_zero);
  }
};

// Produces a thread's A fragment for each of a stage's MMAs in turn.
template <class Way> struct Dequantizer {
  const Pipeline& pipeline;
  int warpgroup;
  const DequantParams* staged;  // These start at the stage's first group.
  DequantParams params[2] = {Way::params(1.0f, 0.0f, 0), Way::params(1.0f, 0.0f, 1)};
  Words<LOAD_WORDS> words;

  METHOD void next(int i, u32 (&fragment)[4]) {
    load(i);
    fill(i, fragment);
  }

  METHOD void load(int i) {
    if (i % MMAS_PER_LOAD == 0) words = load_weights<MMAS_PER_LOAD>(pipeline, warpgroup, i);
    if (SCALED && i * MMA_K % GROUP_K == 0) {
      const u32 slot = swizzled_slot(threadIdx.x % WARPGROUP_SIZE / 4 * 2);
      const ColumnPair both =
          *reinterpret_cast<const ColumnPair*>(staged + i * MMA_K / GROUP_K * WARPGROUP_N + slot);
      params[0] = both.first, params[1] = both.second;
    }
  }

  METHOD void fill(int i, u32 (&fragment)[4]) const {
#pragma unroll
    for (int r = 0; r < 4; ++r)
      fragment[r] = Way::dequantize(words.at + i % MMAS_PER_LOAD * MMA_WORDS, r, params[r % 2]);
  }
};

// Halves a group's scale until its weights fit f16, and returns how many times it did.
FUNCTION int downscale(DequantParams& params) {
  constexpr int SAFE_EXPONENT = 14;  // Every value with this exponent is well within f16.
  const float scale = __uint_as_float(params.scale), zero = InSingles::zero_of(params);
  if (!overflows(scale, zero)) return 0;
  const int excess = (__float_as_int(weight_bound(scale, zero)) >> 23) - 127 - SAFE_EXPONENT;
  params.scale = __float_as_uint(scale * two_to(-excess));
  return excess;
}

// Multiplies the accumulators of each of a thread's two columns by a power of two.
FUNCTION void rescale_accumulators(Accumulators& accum, int first, int second) {
#pragma unroll
  for (int i = 0; i < WARPGROUP_M / 2; ++i)
    accum.at[i] *= two_to(accum_column_offset(i) ? second : first);
}
