// Global loads and stores of codes (the elements' stored bits), singly or as vectors. Offsets count
// elements.

FUNCTION u32 load_4(GLOBAL const u8* p, index_t i) { return p[i / 2] >> (i % 2 * 4) & 0xf; }
FUNCTION u32 load_8(GLOBAL const u8* p, index_t i) { return p[i]; }
FUNCTION u32 load_16(GLOBAL const u8* p, index_t i) { return ((GLOBAL const u16*)p)[i]; }
FUNCTION u32 load_32(GLOBAL const u8* p, index_t i) { return ((GLOBAL const u32*)p)[i]; }
FUNCTION u64 load_64(GLOBAL const u8* p, index_t i) { return ((GLOBAL const u64*)p)[i]; }

// No other thread may be writing the byte's other half.
FUNCTION void store_4(GLOBAL u8* p, index_t i, u32 code) {
  p[i / 2] = (u8)(i % 2 ? (p[i / 2] & 0x0f) | code << 4 : (p[i / 2] & 0xf0) | code);
}
FUNCTION void store_8(GLOBAL u8* p, index_t i, u32 code) { p[i] = (u8)code; }
FUNCTION void store_16(GLOBAL u8* p, index_t i, u32 code) { ((GLOBAL u16*)p)[i] = (u16)code; }
FUNCTION void store_32(GLOBAL u8* p, index_t i, u32 code) { ((GLOBAL u32*)p)[i] = code; }
FUNCTION void store_64(GLOBAL u8* p, index_t i, u64 code) { ((GLOBAL u64*)p)[i] = code; }

// A thread keeps its codes packed in `words`, which start as zeros. After unrolling, `at` and
// `bits` are constants, so the words stay in registers.

FUNCTION u64 get_bits(const u32* words, int at, int bits) {
  if (bits == 64) return words[at / 32] | (u64)words[at / 32 + 1] << 32;
  return words[at / 32] >> at % 32 & 0xffffffffu >> (32 - bits);
}

FUNCTION void put_bits(u32* words, int at, int bits, u64 code) {
  words[at / 32] |= (u32)code << at % 32;
  if (bits == 64) words[at / 32 + 1] = (u32)(code >> 32);
}

// A vector has `bits` bits, from 8 to 128, and `i` counts vectors.
FUNCTION void load_vector(u32* words, int at, int bits, GLOBAL const u8* p, index_t i) {
  u32* w = words + at / 32;
  if (bits == 128) {
    const u32x4 v = ((GLOBAL const u32x4*)p)[i];
    w[0] = v.x, w[1] = v.y, w[2] = v.z, w[3] = v.w;
  } else if (bits == 64) {
    const u32x2 v = ((GLOBAL const u32x2*)p)[i];
    w[0] = v.x, w[1] = v.y;
  } else {
    put_bits(words, at, bits, bits == 32 ? load_32(p, i) : bits == 16 ? load_16(p, i) : p[i]);
  }
}

FUNCTION void store_vector(const u32* words, int at, int bits, GLOBAL u8* p, index_t i) {
  const u32* w = words + at / 32;
  if (bits == 128) {
    u32x4 v;
    v.x = w[0], v.y = w[1], v.z = w[2], v.w = w[3];
    ((GLOBAL u32x4*)p)[i] = v;
  } else if (bits == 64) {
    u32x2 v;
    v.x = w[0], v.y = w[1];
    ((GLOBAL u32x2*)p)[i] = v;
  } else if (bits == 32) {
    store_32(p, i, w[0]);
  } else if (bits == 16) {
    store_16(p, i, w[0] >> at % 32);
  } else {
    store_8(p, i, w[0] >> at % 32);
  }
}

FUNCTION index_t lesser(index_t a, index_t b) { return a < b ? a : b; }

// Where an expert's rows end, given where they begin: never before that, nor past the last row.
FUNCTION index_t expert_end(GLOBAL const u8* offsets, index_t expert, index_t begin, index_t rows) {
  const i64 end = decode_s32(load_32(offsets, expert));
  return end < (i64)begin ? begin : end > (i64)rows ? rows : (index_t)end;
}

FUNCTION index_t last_expert_end(GLOBAL const u8* offsets, index_t experts, index_t rows) {
  index_t end = 0;
  for (index_t expert = 0; expert < experts; expert++) end = expert_end(offsets, expert, end, rows);
  return end;
}
