// Copies windows of an image into the rows of a matrix, with zeros for the taps outside the image.
// A row has each tap's channels in turn. A thread writes one chunk of each of THREAD_ROWS rows, and
// loads it in units of UNIT neighbouring channels.

#define CHUNK (CHUNK_BITS / BITS)

KERNEL(unfold)($parameters) {
  ENTER();
  index_t t = ($first_block + BLOCK_ID) * THREADS + THREAD_ID;
  if (t >= $threads) return;
  const index_t chunk = t % PITCH, group = t / PITCH % GROUPS;
  const index_t first_row = t / PITCH / GROUPS * THREAD_ROWS;
  const index_t taps[] = {$taps}, stride[] = {$stride}, dilation[] = {$dilation};
  const index_t before[] = {$before}, extents[] = {$extents}, outputs[] = {$outputs};

  index_t image = $first + first_row, pixel[RANK];
  UNROLL for (int d = RANK - 1; d >= 0; d--) pixel[d] = image % outputs[d], image /= outputs[d];

  u32 words[THREAD_ROWS][CHUNK_BITS / 32] = {{0}};
  UNROLL for (int r = 0; r < THREAD_ROWS; r++) {
    UNROLL for (int e = 0; e < CHUNK; e += UNIT) {
      const index_t k = chunk * CHUNK + e, c = group * CHANNELS + k % CHANNELS;
      bool is_inside = k < K && $first + first_row + r < $end;
      // A coordinate before the image wraps around, and so is found to be beyond it.
      index_t tap = k / CHANNELS, at[RANK];
      UNROLL for (int d = RANK - 1; d >= 0; d--) {
        const index_t shift = tap % taps[d] * dilation[d] - before[d];
        at[d] = TRANSPOSED ? (pixel[d] - shift) / stride[d] : pixel[d] * stride[d] + shift;
        is_inside &= at[d] < extents[d] && !(TRANSPOSED && (pixel[d] - shift) % stride[d]);
        tap /= taps[d];
      }
      if (is_inside) load_vector(words[r], e * BITS, UNIT * BITS, $src, ($offset) / UNIT);
    }
    bool carries = true;
    UNROLL for (int d = RANK - 1; d >= 0; d--) {
      pixel[d] += carries;
      carries = pixel[d] == outputs[d];
      if (carries) pixel[d] = 0;
    }
    image += carries;
  }
  UNROLL for (int r = 0; r < THREAD_ROWS; r++) {
    const index_t place = group * $group_stride + (first_row + r) * PITCH + chunk;
    if ($first + first_row + r < $end) store_vector(words[r], 0, CHUNK_BITS, $dst, place);
  }
}
