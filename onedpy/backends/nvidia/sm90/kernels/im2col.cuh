// Loads src from an image by TMA's im2col mode. One load takes the same tap of many windows, and
// walks on from row to row and from image to image by itself. What lies outside reads as 0.

#if IMAGE_RANK == 1
#define IM2COL(operands) ".3d" operands " [%0], [%1, {%4, %6, %5}], [%2], {%9}"
#elif IMAGE_RANK == 2
#define IM2COL(operands) ".4d" operands " [%0], [%1, {%4, %6, %7, %5}], [%2], {%9, %10}"
#else
#define IM2COL(operands) ".5d" operands " [%0], [%1, {%4, %6, %7, %8, %5}], [%2], {%9, %10, %11}"
#endif

// The instruction takes the innermost dim first.
FUNCTION void tma_load_im2col(u32 to, u32 barrier, const TensorMap& map, const Window& window,
                              int byte, const u16 (&offset)[IMAGE_RANK], u16 cta_mask) {
  constexpr int X = IMAGE_RANK - 1, Y = X > 0 ? X - 1 : 0, Z = 0;
#define MODE ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
  asm volatile("cp.async.bulk.tensor"
#if MULTICAST > 1
               IM2COL(MODE ".multicast::cluster") ", %3;"
#else
               IM2COL(MODE) ";"
#endif
               ::"r"(to), "l"(&map), "r"(barrier), "h"(cta_mask), "r"(byte), "r"(window.image),
               "r"(window.corner[X]), "r"(window.corner[Y]), "r"(window.corner[Z]), "h"(offset[X]),
               "h"(offset[Y]), "h"(offset[Z])
               : "memory");
}

// Loads a k-tile of this block's share of the tile's rows, which starts at `window`.
FUNCTION void load_windows(const Args& args, const Pipeline& pipeline, const TensorMap& image,
                           const Tile& tile, const Window& window, int k_tile) {
  constexpr int BOXES = SWIZZLE_ATOMS * SWIZZLE_BYTES / SRC_ROW_BYTES;
  // A producer that has given its registers away has too few to unroll this.
#pragma unroll(THREADS % WARPGROUP_SIZE ? BOXES : 1)
  for (int box = 0; box < BOXES; ++box) {
    const Tap tap((k_tile * BOXES + box) * SRC_ROW_BYTES);
    u16 offset[IMAGE_RANK];
#pragma unroll
    for (int d = 0; d < IMAGE_RANK; ++d) offset[d] = tap.index[d] * Image::dilation(args, d);
    // Beyond the last tap, the channels after the last group's give zeros.
    const int group = BOXES == 1 || tap.exists ? tile.batch : args.batches;
    const int row = box * BLOCK_M + multicast_rank() * args.box_rows;
    tma_load_im2col(pipeline.address(SRC_OFFSET + row * SRC_ROW_BYTES),
                    pipeline.full_barrier(pipeline.stage), image, window,
                    group * Image::TAP_BYTES + tap.byte, offset, multicast_mask());
  }
}
