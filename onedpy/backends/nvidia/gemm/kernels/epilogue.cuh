// The epilogue takes a warpgroup's accumulators to dst, one subtile of SUBTILE_ROWS rows at a time.
//
// Each subtile passes through the epilogue buffer, from which every thread reads neighbouring
// columns. That coalesces all accesses to dst and to the operands, lets split-K and sliced-K reduce
// their partial results, and limits the generated code to one subtile's worth.

// Four words of padding in each row avoid bank conflicts. With vectors of eight they go in the
// middle of the row, which also keeps its two halves in different banks.
constexpr int PITCH = WARPGROUP_N + 4;
FUNCTION int buffer_index(int row, int column) {
  return row * PITCH + column + (VECTOR_WIDTH == 8 ? column / 32 * 4 : 0);
}
// The column sums and the row sums for zero points each take one more row of the buffer.
constexpr int COLUMN_SUMS_ROW = SUBTILE_ROWS, ROW_SUMS_ROW = SUBTILE_ROWS + COLUMN_SUMS;
static_assert((ROW_SUMS_ROW + ROW_SUMS) * PITCH * 4 <= EPILOGUE_BUFFER_BYTES, "a subtile must fit");

constexpr int SUBTILES = WARPGROUP_M / SUBTILE_ROWS;
constexpr int SUBTILE_ACCUMS = SUBTILE_ROWS / 2;

// Writes a subtile to the epilogue buffer. `accum` holds the tile's last COUNT accumulators.
template <int COUNT>
FUNCTION void stage_subtile(const Accum (&accum)[COUNT], const ZeroPointSums& sums, int subtile,
                            int warpgroup) {
  Accum* buffer = epilogue_buffer<Accum>(warpgroup);
  Accum* first = buffer + buffer_index(accum_row(), accum_column());
#pragma unroll
  for (int start = 0; start < COUNT; start += SUBTILE_ACCUMS) {
    // Registers cannot be indexed at run time, so each subtile has its own copy of the stores.
    if (subtile != SUBTILES - (COUNT - start) / SUBTILE_ACCUMS) continue;
#pragma unroll
    for (int i = 0; i < SUBTILE_ACCUMS; ++i)
      first[accum_row_offset(i) * PITCH + accum_column_offset(i)] = accum[start + i];
  }
  const int thread = threadIdx.x % WARPGROUP_SIZE;
#pragma unroll
  for (int i = 0; i < 2 * COLUMN_SUMS; ++i) {
    const int total = quad_sum(sums.columns[i]);
    const int column = accum_column() + accum_column_offset(2 * i);
    if (accum_row() == 0) buffer[buffer_index(COLUMN_SUMS_ROW, column)] = total;
  }
#pragma unroll
  for (int i = 0; i < ZeroPointSums::ROWS; ++i) {
    const u32 row = thread + i * WARPGROUP_SIZE - subtile * SUBTILE_ROWS;
    if (ROW_SUMS && row < SUBTILE_ROWS) buffer[ROW_SUMS_ROW * PITCH + row] = sums.rows[i];
  }
}

// This many warpgroups of a cluster each hold a partial result for the same elements.
constexpr int PARTS = SPLIT_K * K_SLICES;

// Reads COUNT neighbouring elements and adds them up over the parts, always in the same order.
// `from` points into the buffer of the first slice of K.
template <int COUNT> FUNCTION void reduce_parts(const Accum* from, Accum* to) {
  struct alignas(4 * COUNT) Vector {
    Accum at[COUNT];
  };
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const Accum* source = from + part % K_SLICES * (EPILOGUE_BUFFER_BYTES / sizeof(Accum));
    if (SPLIT_K > 1)
      source = map_shared_rank(source, part / K_SLICES * MULTICAST + multicast_rank());
    const Vector vector = *reinterpret_cast<const Vector*>(source);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) to[i] = part ? to[i] + vector.at[i] : vector.at[i];
  }
}

// Reads this thread's elements, of which `first` is the first, from rows that are `pitch` apart.
FUNCTION void read_elements(const Accum* first, int pitch, Accum (&to)[THREAD_ELEMENTS]) {
  constexpr int COUNT = VECTOR_WIDTH < 4 ? 1 : 4;
#pragma unroll
  for (int i = 0; i < THREAD_ELEMENTS; i += COUNT)
    reduce_parts<COUNT>(first + thread_row_offset(i) * pitch + thread_column_offset(i), to + i);
}

FUNCTION void store_vector_if(bool predicate, u8* address, const Real* values) {
  u32 words[4] = {};
  if (VECTOR_ELEMENTS == 1) {
    const u64 bits = encode_dst(*values);
    words[0] = bits, words[1] = bits >> 32;
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR_ELEMENTS * DST_BYTES / 4; ++i)
      words[i] = pack_dst(values + i * 4 / DST_BYTES);
  }
  store_if<VECTOR_ELEMENTS * DST_BYTES>(predicate, address, words);
}

#ifdef DST_GROUP_N
// The maximum over the threads that share a dynamic scale. If its group spans two warpgroup tiles,
// the warpgroups exchange their maxima through the padding of their epilogue buffers.
FUNCTION float group_max(float value, int pass, int warpgroup) {
  static_assert(VECTOR_WIDTH == THREAD_ELEMENTS, "a thread's columns must be in one group");
#pragma unroll
  for (int lanes = 1; lanes < min(DST_GROUP_N / VECTOR_WIDTH, THREADS_PER_ROW); lanes *= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, lanes));
  if (DST_GROUP_N > WARPGROUP_N) {
    const int padding = thread_row(pass) * PITCH + WARPGROUP_N / 2;
    if (thread_column(0) == 0) epilogue_buffer<float>(warpgroup)[padding] = value;
    sync_consumers();
    value = fmaxf(value, epilogue_buffer<float>(warpgroup ^ 1)[padding]);
    sync_consumers();
  }
  return value;
}

// Stores the dynamic scale of this thread's group, and divides the results by it.
FUNCTION void quantize(const Args& args, int batch, u32 row, u32 column, bool inside, int pass,
                       int warpgroup, float (&results)[THREAD_ELEMENTS]) {
  float amax = 0.0f;
#pragma unroll
  for (float result : results) amax = fmaxf(amax, magnitude(result));
  const u32 code = encode_scale(group_max(inside ? amax : 0.0f, pass, warpgroup));
  const bool is_first = inside && column % DST_GROUP_N == 0;
  store_if<DST_SCALE_BYTES>(is_first, scale_address(args, batch, row, column), {code});
#pragma unroll
  for (float& result : results) result = fast_divide(result, decode_scale(code));
}
#endif

FUNCTION int subtile_count(const Tile& tile) { return ceil_div(tile.rows(), SUBTILE_ROWS); }

FUNCTION void load_subtile_operands(const Args& args, const Tile& tile, int subtile,
                                    Operands& operands) {
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass)
    load_row_operands(args, tile, u32(tile.row) + subtile * SUBTILE_ROWS, pass, operands);
}

FUNCTION void load_first_operands(const Args& args, const Tile& tile, Operands& operands) {
  load_tile_operands(args, tile, operands);
  load_subtile_operands(args, tile, 0, operands);
}

// A convolution's K may be too short to hide the loads of a residual, so they start a tile ahead.
FUNCTION void prefetch_operands(const Args& args, const Tile& tile) {
#pragma unroll
  for (int first = 0; first < WARPGROUP_M; first += WARPGROUP_SIZE) {
    const int row = tile.row + first + threadIdx.x % WARPGROUP_SIZE;
    if (row < tile.row_end && tile.column < args.n)
      prefetch_row_operands(args, tile.batch, row, tile.column);
  }
}

FUNCTION void store_pass(const Args& args, const Tile& tile, int subtile, int pass, int warpgroup,
                         const Operands& operands) {
  const int first_slice = K_SLICES > 1 ? warpgroup_tile_of(warpgroup) * K_SLICES : warpgroup;
  const Accum* buffer = epilogue_buffer<Accum>(first_slice);
  Accum accum[THREAD_ELEMENTS], column_sums[THREAD_ELEMENTS] = {}, row_sums[PASS_THREAD_ROWS] = {};
  read_elements(buffer + buffer_index(thread_row(0), thread_column(0)) + pass * PASS_ROWS * PITCH,
                PITCH, accum);
  if (COLUMN_SUMS)
    read_elements(buffer + buffer_index(COLUMN_SUMS_ROW, thread_column(0)), 0, column_sums);
#pragma unroll
  for (int i = 0; i < ROW_SUMS * PASS_THREAD_ROWS; ++i)
    reduce_parts<1>(buffer + ROW_SUMS_ROW * PITCH + thread_row(pass) + i, row_sums + i);
  Real results[THREAD_ELEMENTS];
#pragma unroll
  for (int i = 0; i < THREAD_ELEMENTS; ++i)
    results[i] = evaluate(args, operands, pass, i, accum[i], row_sums[thread_row_offset(i)],
                          column_sums[i]);

  const u32 first_row = u32(tile.row) + subtile * SUBTILE_ROWS + thread_row(pass);
  const u32 column = u32(tile.column) + thread_column(0);
#ifdef DST_GROUP_N
  quantize(args, tile.batch, first_row, column, first_row < tile.row_end && column < args.n, pass,
           warpgroup, results);
#endif
#pragma unroll
  for (int i = 0; i < THREAD_ELEMENTS; i += VECTOR_ELEMENTS) {
    const u32 row = first_row + thread_row_offset(i), right = thread_column_offset(i);
    u8* address = BLOCKED_DST ? dst_address(args, tile.batch, row, column + right)
                              : dst_address(args, tile.batch, row, column) + right * DST_BYTES;
    store_vector_if(row < tile.row_end && column + right < args.n, address, results + i);
  }
}

// Takes the subtile in the epilogue buffer to dst, and calls `before_pass` ahead of each pass.
template <class Callback>
FUNCTION void store_subtile(const Args& args, const Tile& tile, int subtile, int warpgroup,
                            const Operands& operands, Callback before_pass) {
  const auto sync_buffer = [&] { K_SLICES > 1 ? sync_consumers() : sync_warpgroup(warpgroup); };
  SPLIT_K > 1 ? cluster_sync() : sync_buffer();
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    // The warpgroups that hold partial results take turns at reducing and storing a pass.
    if ((subtile * PASSES + pass) % PARTS != k_slice_of(warpgroup) * SPLIT_K + split_k_rank())
      continue;
    before_pass();
    store_pass(args, tile, subtile, pass, warpgroup, operands);
  }
  // No memory ordering is needed here, as the stores have already used what was read.
  SPLIT_K > 1 ? cluster_sync_relaxed() : sync_buffer();
}

// Stores a tile's first `subtiles`. The operands in `next` are loaded one subtile ahead, to hide
// their latency.
FUNCTION void store_tile(const Args& args, const Tile& tile, int subtiles, int warpgroup,
                         const Accumulators& accum, Operands& next) {
#pragma unroll 1
  for (int subtile = 0; subtile < subtiles; ++subtile) {
    const Operands operands = next;
    if (SUBTILES > 1) load_subtile_operands(args, tile, subtile + 1, next);
    stage_subtile(accum.at, accum.sums, subtile, warpgroup);
    store_subtile(args, tile, subtile, warpgroup, operands, [] {});
  }
}
