// Copies a tensor's k-tiles by cp.async, into boxes like those that TMA fills on Hopper.

// Where a byte of a box of ROWS rows of WIDTH bytes lies, if it came from `Tensor`.
//
// cp.async is several times slower if a line of 128 bytes does not land in one line of shared
// memory. In the col32 orders a line has two chunks of four rows, so each 16 rows of a box are laid
// out like that. The chunks of a line are then permuted to keep ldmatrix free of bank conflicts.
template <class Tensor, int ROWS, int WIDTH> struct Box {
  static constexpr bool KEEPS_LINES = Tensor::LINE_ROW_BIT && ROWS >= 16 && WIDTH == SWIZZLE_BYTES;

  FUNCTION u32 place(u32 byte) {
    if (WIDTH > SWIZZLE_BYTES) return byte;  // Packed weights need no swizzle.
    if (!KEEPS_LINES) return swizzled<WIDTH>(byte);
    const u32 row = byte / WIDTH, chunk = byte % WIDTH / CHUNK_BYTES;
    const u32 line = row >> (Tensor::LINE_ROW_BIT == 1 ? 2 : 1) & 3;
    const u32 in_line = chunk % 2 + row % 2 * 2 + (row >> Tensor::LINE_ROW_BIT & 1) * 4;
    const u32 permuted = in_line ^ (line & 1) ^ (line & 2) << 1;
    return (row / 16 * 16 + chunk / 2 * 4 + line) * WIDTH + permuted * CHUNK_BYTES +
           byte % CHUNK_BYTES;
  }

  // The chunk that a thread copies first, such that each eight threads read one line.
  FUNCTION u32 first_chunk(u32 thread) {
    if (!KEEPS_LINES) return thread;
    u32 row = thread / 2 % 16;
    if (Tensor::LINE_ROW_BIT == 3) row = (row & 1) | (row & 2) << 2 | (row & 12) >> 1;
    return (thread / 128 * 16 + row) * 8 + thread / WARP_SIZE % 4 * 2 + thread % 2;
  }
};

// A place in Src or Weights, which sm80/copies.py describes as rows of bytes.
struct Place {
  int row, byte;
};

// A thread's part of one tensor's copies. A stage has BOXES boxes of ROWS rows of WIDTH bytes.
//
// K runs along the tensor's rows. With K_IS_ROWS it runs down them, and a box is a stack of one
// for each warpgroup tile. With SCATTERED, each row may be anywhere.
template <class Tensor, int BOXES, int ROWS, int WIDTH, bool K_IS_ROWS, bool SCATTERED>
class Copier {
 public:
  static constexpr int ROW_CHUNKS = WIDTH / CHUNK_BYTES, CHUNKS = BOXES * ROWS * ROW_CHUNKS;
  static constexpr int COPIES = (CHUNKS + THREADS - 1) / THREADS;

  // The tile starts at `origin`, and its rows end at `row_end`.
  METHOD Copier(const Args& args, u32 batch_offset, Place origin, int row_end) {
    typedef Box<Tensor, ROWS, WIDTH> Layout;
    const u32 chunk = Layout::first_chunk(threadIdx.x);
    const Place own = place_of(chunk);
    const Place first = {origin.row + own.row, origin.byte + own.byte};
    left = {row_end - first.row, Tensor::width(args) - first.byte};
    const u32 offset = batch_offset + offset_of(args, {SCATTERED ? 0 : first.row, first.byte});
    from = Tensor::base(args) + u64(offset) * CHUNK_BYTES;
    to = Layout::place(chunk * CHUNK_BYTES);
#pragma unroll
    for (int i = 0; SCATTERED && i < COPIES; ++i) {
      const Place at = place_of(i * THREADS);
      const int row = source_row(args, min(first.row + at.row, row_end - 1));
      offsets[i] = row < 0 || at.row >= left.row ? NOWHERE : offset_of(args, {row, at.byte});
    }
  }

  // Starts the `i`th copy of the current k-tile into `boxes`. What is out of bounds becomes zeros.
  METHOD void copy(const Args& args, int i, u32 boxes) const {
    if (CHUNKS < THREADS && threadIdx.x >= CHUNKS) return;
    const Place at = place_of(i * THREADS);
    const bool has_row = SCATTERED ? offsets[i] != NOWHERE : at.row < left.row;
    const u8* source = from + u64(SCATTERED ? offsets[i] : offset_of(args, at)) * CHUNK_BYTES;
    const u32 target = boxes + to + i * THREADS * CHUNK_BYTES;
    if (Tensor::IS_RAGGED)
      copy_async(target, source, has_row ? saturate_int(left.byte - at.byte, 0, CHUNK_BYTES) : 0);
    else copy_async_if(has_row && at.byte < left.byte, target, source);
  }

  METHOD void advance(const Args& args) {
    constexpr Place STEP = {K_IS_ROWS ? BLOCK_K : 0, K_IS_ROWS ? 0 : BOXES * WIDTH};
    from += u64(offset_of(args, STEP)) * CHUNK_BYTES;
    left.row -= STEP.row, left.byte -= STEP.byte;
  }

 private:
  static constexpr u32 NOWHERE = ~0u;

  // Where a stage's chunk comes from, relative to the k-tile. Every extent is a power of two, so
  // the places of a thread's chunks, and their offsets, differ from its first by constants.
  FUNCTION Place place_of(u32 chunk) {
    const int box = chunk / (ROWS * ROW_CHUNKS), row = chunk / ROW_CHUNKS % ROWS;
    const int byte = chunk % ROW_CHUNKS * CHUNK_BYTES;
    if (!K_IS_ROWS) return {row, box * WIDTH + byte};
    return {box * WEIGHT_BOX_K + row % WEIGHT_BOX_K, row / WEIGHT_BOX_K * WIDTH + byte};
  }
  FUNCTION u32 offset_of(const Args& args, Place at) {
    return Tensor::offset(args, at.row, u32(at.byte) / CHUNK_BYTES);
  }
  // A gathered row is negative if its token is out of range.
  FUNCTION int source_row(const Args& args, int row) {
#if GATHERS
    return src_token(args, row) < Tensor::rows(args) ? int(src_token(args, row)) : -1;
#else
    return row;
#endif
  }

  const u8* from;
  u32 to;
  Place left;  // This much of the tensor lies from the thread's first chunk on.
  u32 offsets[COPIES];
};
