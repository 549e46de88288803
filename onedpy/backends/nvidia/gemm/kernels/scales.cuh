// Reads the scales and zero points that vary along K, from any layout and type.
//
// An `Operand` is SrcScales, SrcZeros, WeightsScales or WeightsZeros, which gpu/gemm/codegen.py
// prints. Loading and decoding are separate steps, so that a kernel can work while it waits.

template <class Operand> FUNCTION const u8* address(const Args& args, Coord at) {
  return Operand::base(args) + Operand::index(args, at) * Operand::BITS / 8;
}

// A 4-bit code comes with the other half of its byte, since to drop that would wait for the load.
// An f64 does wait, to be rounded to the f32 that it is applied as.
template <class Operand> FUNCTION u32 load_bits(const Args& args, Coord at) {
  constexpr int BITS = Operand::BITS;
  if (BITS == 64) return as_uint(decode_f64(load_64(address<Operand>(args, at), 0)));
  return BITS ? load_code<BITS == 4 ? 8 : BITS>(address<Operand>(args, at), 0) : 0;
}
template <class Operand> FUNCTION u32 code_in(const Args& args, Coord at, u32 bits) {
  return Operand::BITS == 4 ? bits >> Operand::index(args, at) % 2 * 4 & 15 : bits;
}
template <class Operand> FUNCTION float decode(const Args& args, Coord at, u32 bits) {
  return Operand::decode(code_in<Operand>(args, at, bits));
}
template <class Operand> FUNCTION float read(const Args& args, Coord at) {
  return decode<Operand>(args, at, load_bits<Operand>(args, at));
}

// A tile of few rows cannot hide the latency of its scales, so they are prefetched from a k-tile
// on. That changes nothing that a kernel sees, so it may start while the previous grid still runs.
FUNCTION void prefetch_scales(const Args& args, const Tile& tile, int k_tile) {
  const u32 thread = threadIdx.x % WARPGROUP_SIZE, k = k_tile * BLOCK_K + thread / 2 * GROUP_K;
  const Coord at = {tile.batch, k, min(tile.column + thread % 2 * (WARPGROUP_N / 2), args.n - 1u)};
  if (!SCALED || BLOCK_M > 64 || k >= min(tile.k_tile_end * BLOCK_K, args.k)) return;
  if (WeightsScales::BITS) PREFETCH(address<WeightsScales>(args, at));
  if (WeightsZeros::BITS) PREFETCH(address<WeightsZeros>(args, at));
}

// A warpgroup stages the scales of SCALE_K_TILES k-tiles at a time, in SCALE_BUFFER_BYTES.
constexpr int GROUPS_PER_STAGE = WARPGROUP_ATOMS * SWIZZLE_K / GROUP_K;
constexpr int STAGED_GROUPS = SCALE_K_TILES * GROUPS_PER_STAGE;

// Where one of the groups that are staged from `k_tile` on starts, within the tile's range of K.
FUNCTION u32 staged_k(const Args& args, const Tile& tile, int warpgroup, int k_tile, u32 group) {
  const u32 stage = (k_tile + group / GROUPS_PER_STAGE) * BLOCK_K;
  const u32 slice = k_slice_of(warpgroup) * WARPGROUP_ATOMS * SWIZZLE_K;
  return min(stage + slice + group % GROUPS_PER_STAGE * GROUP_K,
             min(tile.k_tile_end * BLOCK_K, args.k) - 1u);
}

// Each thread stages a run of neighbouring columns in one group.
constexpr int RUN = STAGED_GROUPS > 1 ? STAGED_GROUPS * WARPGROUP_N / WARPGROUP_SIZE : 1;
FUNCTION u32 run_group() {
  return threadIdx.x % WARPGROUP_SIZE * RUN / WARPGROUP_N % STAGED_GROUPS;
}
FUNCTION u32 run_column() { return threadIdx.x * RUN % WARPGROUP_N; }

FUNCTION Coord run_start(const Args& args, const Tile& tile, int warpgroup, int k_tile) {
  return {tile.batch, staged_k(args, tile, warpgroup, k_tile, run_group()),
          tile.column + run_column()};
}

// The place of a run's `i`th column among those of a group. The two columns that one thread
// multiplies are side by side. A run is aligned, so no bits carry into others.
FUNCTION constexpr u32 interleaved(u32 column) {
  return COLUMN_STEP == 1 ? column : (column & ~15) | (column & 7) << 1 | (column & 8) >> 3;
}
FUNCTION u32 run_slot(int i) { return interleaved(run_column()) + interleaved(i); }

// A thread's run of one of the weights' operands. Columns past the last are clamped to it.
template <class Operand> class Run {
 public:
  METHOD void load(const Args& args, Coord start) {
#pragma unroll
    for (int i = 0; i < RUN; i += WIDTH) {
      const Coord at = coord(args, start, i);
      if (WIDTH == 1) vectors[i].at[0] = load_bits<Operand>(args, at);
      else vectors[i / WIDTH] = *reinterpret_cast<const Vector*>(address<Operand>(args, at));
    }
  }

  METHOD u32 code(const Args& args, Coord start, int i) const {
    const int bit = i % WIDTH * BITS;
    const u32 word = vectors[i / WIDTH].at[bit / 32];
    if (WIDTH == 1) return code_in<Operand>(args, coord(args, start, i), word);
    return word >> bit % 32 & u32((1ull << BITS) - 1);
  }
  METHOD float value(const Args& args, Coord start, int i) const {
    return Operand::decode(code(args, start, i));
  }

 private:
  static constexpr int BITS = Operand::BITS;
  static constexpr int WIDEST = RUN < Operand::ALIGNMENT ? RUN : Operand::ALIGNMENT;
  static constexpr int WIDTH = WIDEST * BITS >= 32 ? WIDEST : 1;
  typedef Words<(WIDTH > 1 ? WIDTH * BITS / 32 : 1)> Vector;

  FUNCTION Coord coord(const Args& args, Coord start, int i) {
    return {start.batch, start.row, min(start.column + i, args.n - u32(WIDTH))};
  }

  Vector vectors[RUN / WIDTH];
};
