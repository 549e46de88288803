// mma.sync, and how a warpgroup applies it to its tiles.
//
// A warp that had only 16 columns would spend its time reading src from shared memory. So each
// warpgroup has TILES warpgroup tiles, which share each fragment of src. The code that Hopper
// shares knows them as so many more warpgroups, each by its `role`.

FUNCTION int role(int warpgroup, int tile) { return tile * WARPGROUPS + warpgroup; }

// One object for each of a warpgroup's tiles.
template <class T> struct PerTile {
  T at[TILES];
  METHOD T& operator[](int tile) { return at[tile]; }
};
// `make` is given each tile's role.
template <class Make> FUNCTION auto per_tile(int warpgroup, Make make) {
  static_assert(TILES <= 2 || !sizeof(make), "each tile is named here");
  typedef PerTile<decltype(make(0))> Result;
  if constexpr (TILES == 1) return Result{make(role(warpgroup, 0))};
  else return Result{make(role(warpgroup, 0)), make(role(warpgroup, 1))};
}

// The block's tile, from the first row and column of one role on.
FUNCTION Tile tile_of(Tile tile, int role) {
  tile.row += m_slice_of(role) * WARPGROUP_M;
  tile.column += warpgroup_tile_of(role) * WARPGROUP_N;
  return tile;
}

// The staged scales of each role follow the stages.
template <class T> FUNCTION T* scale_buffer(int role) {
  return reinterpret_cast<T*>(shared + STAGES * STAGE_BYTES + role * SCALE_BUFFER_BYTES);
}

// Adds the product of a fragment of weights and one of eight rows of src to four accumulators.
#if SRC_INTEGER
FUNCTION void mma(int* d, const u32* a, const u32* b) {
  MMA_SYNC("m16n8k32.row.col.s32." A_TYPE "." B_TYPE ".s32", "+r");
}
#elif !SRC_FP8
FUNCTION void mma(float* d, const u32 (&a)[4], const u32* b) { mma_halves(d, a, b[0], b[1]); }
#elif MULTIPLIES_FP8
FUNCTION void mma(float* d, const u32* a, const u32* b) {
  MMA_SYNC("m16n8k32.row.col.f32." A_TYPE "." B_TYPE ".f32", "+f");
}
#else
// An e5m2 is the upper half of an f16.
template <bool E5M2> FUNCTION u32 fp8_to_f16(u32 word, int half) {
  return E5M2 ? __byte_perm(word, 0, half ? 0x3424 : 0x1404) : e4m3_to_f16(word, half);
}

// Elsewhere fp8 is widened to f16 for two MMAs. They take K in another order, but the same on
// both sides. The compiler widens each fragment once, however many MMAs it serves.
FUNCTION void mma(float* d, const u32* weights, const u32* src) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    u32 a[4], b[2];
#pragma unroll
    for (int r = 0; r < 4; ++r) a[r] = fp8_to_f16<WEIGHTS_E5M2>(weights[2 * i + r % 2], r / 2);
#pragma unroll
    for (int r = 0; r < 2; ++r) b[r] = fp8_to_f16<SRC_E5M2>(src[i], r);
    MMA_SYNC("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  }
}
#endif

// src is loaded in slabs of this many rows, which are one or two fragments.
constexpr int SLAB_ROWS = WARPGROUP_M < 16 ? 8 : 16;

// Loads the slab from `first_row` on, for a stage's `i`th MMA.
FUNCTION void load_slab(const Pipeline& pipeline, int warpgroup, int i, int first_row,
                        u32 (&to)[4]) {
  const u32 lane = threadIdx.x % WARP_SIZE, row = (lane % 8 + lane / 16 * 8) % SLAB_ROWS;
  const u32 start = src_offset(i / MMAS_PER_ATOM, first_row + row, warpgroup);
  const u32 chunk = i % MMAS_PER_ATOM * 2 + lane / 8 % 2;
  const u32 address = pipeline.address(start + src_chunk(row, chunk));
  SLAB_ROWS == 8 ? ldmatrix_x2(to, address) : ldmatrix_x4(to, address);
}

// `accum` is where the slab's accumulators start.
FUNCTION void mma_slab(PartialAccum* accum, const u32 (&weights)[4], const u32 (&slab)[4]) {
#pragma unroll
  for (int i = 0; i < SLAB_ROWS / 8; ++i) mma(accum + 4 * i, weights, slab + 2 * i);
}

// Issues a stage's `i`th MMA for all of a warp's rows and tiles.
template <class Sums>
FUNCTION void mma_step(Pipeline& pipeline, int warpgroup, int i, const u32 (&weights)[TILES][4],
                       Sums (&sums)[TILES]) {
#pragma unroll
  for (int row = 0; row < WARPGROUP_M; row += SLAB_ROWS) {
    u32 slab[4];
    load_slab(pipeline, warpgroup, i, row, slab);
#pragma unroll
    for (int t = 0; t < TILES; ++t) mma_slab(sums[t].at + row / 2, weights[t], slab);
  }
  pipeline.refill(i);
}
