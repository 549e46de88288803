// The pipeline through which cp.async feeds the tensor cores. Every thread copies a few chunks of
// each k-tile.

// Packed weights are copied as a row for each warp's columns.
constexpr int WARP_N = 16;
constexpr int WEIGHTS_WIDTH = PACKED_WEIGHTS ? WARP_SIZE * CHUNK_BYTES : WEIGHT_ROW_BYTES;
constexpr int WEIGHTS_ROWS = WEIGHT_BOX_BYTES / WEIGHTS_WIDTH;

// The place of plain weights in their box, and that of a row's `i`th chunk of src from its start.
FUNCTION u32 place_in_weights(u32 byte) {
  return Box<Weights, WEIGHTS_ROWS, WEIGHTS_WIDTH>::place(byte);
}
FUNCTION u32 src_chunk(u32 row, u32 i) {
  const u32 start = row * SWIZZLE_BYTES;
  return Box<Src, BLOCK_M, SWIZZLE_BYTES>::place(start + i * CHUNK_BYTES) - start;
}

// While one stage is multiplied, the stage before it is refilled with the k-tile STAGES - 1 ahead.
class Pipeline {
 public:
  // `tile` starts at the block's first column.
  METHOD Pipeline(const Args& args, const Tile& tile)
      : args(args),
#if UNFOLDS
        src(args, tile),
#else
        src(args, src_batch_offset(args, tile.batch), {tile.row, 0}, tile.row_end),
#endif
        weights(args, weights_batch_offset(args, tile.batch), weights_origin(tile),
                Weights::rows(args)) {}

  METHOD void start() {
#pragma unroll 1
    for (free = base; free < current; free += STAGE_BYTES) copy(0, 1);
  }

  // Moves on to the next k-tile, once the whole block has copied it and has finished with the last.
  METHOD void advance() {
    wait_for_copies_but<STAGES - 2>();
    __syncthreads();
    free = current;
    current = current == base + (STAGES - 1) * STAGE_BYTES ? base : current + STAGE_BYTES;
    if (!SPREADS_COPIES) copy(0, 1);
  }

  // A mainloop calls this after it has issued the `i`th of a stage's MMAs.
  METHOD void refill(int i) {
    if (SPREADS_COPIES) copy(i, MMAS_PER_STAGE);
  }

  // Afterwards the stages' memory is free for other uses.
  METHOD void drain() const {
    wait_for_copies();
    __syncthreads();
  }

  // These two take an offset within the current stage.
  METHOD u32 address(u32 offset) const { return current + offset; }
  template <class T> METHOD T load(u32 offset) const {
    return *static_cast<const T*>(__cvta_shared_to_generic(address(offset)));
  }

 private:
  // Copies go between the MMAs, so as not to hold those up. With two stages the next k-tile would
  // wait for them, which only another block's long k-tile hides.
  static constexpr bool SPREADS_COPIES = STAGES > 2 || (BLOCKS_PER_SM > 1 && BLOCK_M >= 128);

  FUNCTION Place weights_origin(const Tile& tile) {
    if (WEIGHTS_N_MAJOR) return {0, tile.column / 8 * WEIGHT_BITS};
    return {PACKED_WEIGHTS ? tile.column / WARP_N : tile.column, 0};
  }

  // Starts one of `parts` shares of the next k-tile's copies.
  METHOD void copy(int part, int parts) {
    constexpr int OF_WEIGHTS = decltype(weights)::COPIES, ALL = OF_WEIGHTS + decltype(src)::COPIES;
#pragma unroll
    for (int i = 0; i < ALL; ++i) {
      if (i * parts / ALL != part) continue;
      if (i < OF_WEIGHTS) weights.copy(args, i, free);
      else src.copy(args, i - OF_WEIGHTS, free + SRC_OFFSET);
    }
    if (part == parts - 1) commit_copies(), weights.advance(args), src.advance(args);
  }

  const Args& args;
#if UNFOLDS
  WindowCopier src;
#else
  Copier<Src, SWIZZLE_ATOMS, BLOCK_M, SWIZZLE_BYTES, false, GROUPED> src;
#endif
  Copier<Weights, WEIGHT_BOXES, WEIGHTS_ROWS, WEIGHTS_WIDTH, WEIGHTS_N_MAJOR, false> weights;
  const u32 base = address_of(shared);
  u32 current = base + (STAGES - 1) * STAGE_BYTES, free;
};
