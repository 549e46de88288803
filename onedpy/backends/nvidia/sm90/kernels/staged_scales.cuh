// Brings the mixed-input mainloop's scales and zero points to the threads that dequantise with
// them, through the epilogue buffer.

constexpr int MMAS_PER_STAGE = WARPGROUP_ATOMS * MMAS_PER_ATOM;
constexpr int GROUPS_PER_STAGE = WARPGROUP_ATOMS * SWIZZLE_K / GROUP_K;
constexpr int STAGED_GROUPS = SCALE_K_TILES * GROUPS_PER_STAGE;
static_assert(!SCALED ||
                  STAGED_GROUPS * WARPGROUP_N * sizeof(DequantParams) <= EPILOGUE_BUFFER_BYTES,
              "the staged scales must fit");

// A thread's part of the scales and zero points of SCALE_K_TILES k-tiles: those of one column, in
// every other group. They are loaded one round ahead, from any layout, and decoded only when they
// are staged.
struct ScaleLoader {
  static constexpr int GROUP_STRIDE = WARPGROUP_SIZE / WARPGROUP_N,
                       COUNT = SCALED ? STAGED_GROUPS / GROUP_STRIDE : 1;
  int warpgroup;
  u32 scales[COUNT], zeros[COUNT];

  FUNCTION int group(int i) {
    return i * GROUP_STRIDE + threadIdx.x % WARPGROUP_SIZE / WARPGROUP_N;
  }
  FUNCTION u32 k_of(u32 group) {
    return group / GROUPS_PER_STAGE * BLOCK_K + group % GROUPS_PER_STAGE * GROUP_K;
  }
  METHOD u32 k(int k_tile, int i) const {
    const u32 first =
        k_tile * BLOCK_K + k_slice_of(warpgroup) * WARPGROUP_ATOMS * SWIZZLE_K + k_of(group(0));
    return first + k_of(i * GROUP_STRIDE);
  }
  METHOD Coord coord(const Args& args, const Tile& tile, int k_tile, int i) const {
    const u32 last = min(tile.k_tile_end * BLOCK_K, args.k) - 1;
    return {tile.batch, min(k(k_tile, i), last),
            min(tile.column + threadIdx.x % WARPGROUP_N, args.n - 1u)};
  }

  METHOD void load(const Args& args, const Tile& tile, int k_tile) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      scales[i] = load_weights_scale(args, coord(args, tile, k_tile, i));
      zeros[i] = load_weights_zero(args, coord(args, tile, k_tile, i));
    }
  }

  // Writes the scales and zero points to shared memory, with a thread's two columns, which are 8
  // apart, side by side. Returns whether this way of dequantising takes them all.
  template <class Way>
  METHOD bool stage(const Args& args, const Tile& tile, int k_tile, DequantParams* staged) const {
    const u32 column = threadIdx.x % WARPGROUP_N;
    const int slot = (column & ~15) | (column & 7) << 1 | (column & 8) >> 3;
    DequantParams* first = staged + group(0) * WARPGROUP_N + slot;
    float largest_scale = 0.0f, largest_zero = 0.0f;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Coord at = coord(args, tile, k_tile, i);
      const float scale = decode_weights_scale(args, at, scales[i]);
      const float zero = decode_weights_zero(args, at, zeros[i]);
      first[i * GROUP_STRIDE * WARPGROUP_N] = Way::params(scale, zero, slot % 2);
      largest_scale = fmaxf(largest_scale, fabsf(scale));
      largest_zero = fmaxf(largest_zero, fabsf(zero));
    }
    return Way::takes(largest_scale, largest_zero);
  }
};

// Produces a thread's A fragment for each of a stage's MMAs in turn.
template <class Way> struct Dequantizer {
  const Pipeline& pipeline;
  int warpgroup;
  const DequantParams* staged;  // These start at the stage's first group.
  DequantParams params[2] = {Way::params(1.0f, 0.0f, 0), Way::params(1.0f, 0.0f, 1)};
  Words<BOX_WORDS> box;

  METHOD void next(int i, u32 (&fragment)[4]) {
    load(i);
    fill(i, fragment);
  }

  METHOD void load(int i) {
    if (i % MMAS_PER_BOX == 0) box = load_packed<MMAS_PER_BOX>(pipeline, warpgroup, i);
    if (SCALED && i * MMA_K % GROUP_K == 0) {
      const uint4* pairs = reinterpret_cast<const uint4*>(staged + i * MMA_K / GROUP_K * WARPGROUP_N);
      const uint4 both = pairs[threadIdx.x % WARPGROUP_SIZE / 4];
      params[0] = {both.x, both.y}, params[1] = {both.z, both.w};
    }
  }

  METHOD void fill(int i, u32 (&fragment)[4]) const {
#pragma unroll
    for (int r = 0; r < 4; ++r)
      fragment[r] = Way::dequantize(box.at + i % MMAS_PER_BOX * MMA_WORDS, r, params[r % 2]);
  }
};
