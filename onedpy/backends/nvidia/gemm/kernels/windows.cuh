// In an implicit GEMM, a row of src is a window of an image, and K runs over the window's taps.
// gpu/gemm/codegen.py prints `Image`.

// The coordinates of a row's first tap, which may lie in the padding.
struct Window {
  u32 image;
  int corner[Image::RANK];

  METHOD Window(const Args& args, u32 row) : image(row) {
#pragma unroll
    for (int d = Image::RANK - 1; d >= 0; --d) {
      const u32 outputs = Image::outputs(args, d), rest = image / outputs;
      corner[d] = (image - rest * outputs) * Image::stride(args, d) - Image::before(args, d);
      image = rest;
    }
  }
};

// The tap, and the byte of its channels, at some byte of a row. The last k-tile may go beyond them.
struct Tap {
  bool exists;
  u32 byte, index[Image::RANK];

  METHOD explicit Tap(u32 byte_of_row) : byte(byte_of_row % Image::TAP_BYTES) {
    u32 tap = byte_of_row / Image::TAP_BYTES;
#pragma unroll
    for (int d = Image::RANK - 1; d >= 0; --d)
      index[d] = tap % Image::taps(d), tap /= Image::taps(d);
    exists = tap == 0;
  }
};
