// Copies the k-tiles of an implicit GEMM's src from an image, in place of a `Copier`.
//
// A thread has the same few rows throughout. For each it keeps the offset of the window's corner,
// and a mask with a bit for each tap of each dim that lies inside the image. A copy then takes one
// addition and one test.
class WindowCopier {
 public:
  static constexpr int ROW_CHUNKS = SWIZZLE_BYTES / CHUNK_BYTES, BOX_CHUNKS = BLOCK_M * ROW_CHUNKS;
  static constexpr int CHUNKS = SWIZZLE_ATOMS * BOX_CHUNKS, COPIES = (CHUNKS + THREADS - 1) / THREADS;

  METHOD WindowCopier(const Args& args, const Tile& tile)
      : byte(threadIdx.x / BOX_CHUNKS * SWIZZLE_BYTES + threadIdx.x % ROW_CHUNKS * CHUNK_BYTES) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int row = tile.row + (threadIdx.x + r * THREADS) / ROW_CHUNKS % BLOCK_M;
      const Window window(args, row);
      corners[r] = window.image * Image::image_pitch(args) +
                   tile.batch * (Image::TAP_BYTES / CHUNK_BYTES);
      masks[r] = 0;
#pragma unroll
      for (int d = 0; d < Image::RANK; ++d) {
        corners[r] += window.corner[d] * Image::pitch(args, d);
#pragma unroll
        for (int k = 0; k < Image::taps(d); ++k) {
          const u32 at = window.corner[d] + k * Image::dilation(args, d);
          masks[r] |= u32(row < tile.row_end && at < Image::extent(args, d)) << first_bit(d) + k;
        }
      }
    }
  }

  METHOD void copy(const Args& args, int i, u32 boxes) const {
    if (CHUNKS < THREADS && threadIdx.x >= CHUNKS) return;
    const Tap tap(byte + i * THREADS / BOX_CHUNKS * SWIZZLE_BYTES);
    u32 offset = tap.byte / CHUNK_BYTES, needed = tap.exists ? 0 : NO_TAP;
#pragma unroll
    for (int d = 0; d < Image::RANK; ++d) {
      offset += tap.index[d] * (Image::dilation(args, d) * Image::pitch(args, d));
      needed |= 1u << first_bit(d) + tap.index[d];
    }
    const u32 place = swizzled<SWIZZLE_BYTES>(threadIdx.x * CHUNK_BYTES);
    copy_async_if((masks[i % ROWS] & needed) == needed, boxes + place + i * THREADS * CHUNK_BYTES,
                  Src::base(args) + u64(corners[i % ROWS] + offset) * CHUNK_BYTES);
  }

  METHOD void advance(const Args&) { byte += SWIZZLE_ATOMS * SWIZZLE_BYTES; }

 private:
  static constexpr int ROWS = BOX_CHUNKS > THREADS ? BOX_CHUNKS / THREADS : 1;
  static constexpr u32 NO_TAP = 1u << 31;  // No mask has this bit.

  FUNCTION constexpr int first_bit(int d) { return d ? first_bit(d - 1) + Image::taps(d - 1) : 0; }

  u32 byte;  // The thread's first chunk of the current k-tile starts at this byte of its row.
  u32 corners[ROWS], masks[ROWS];
};
