// A norm whose rows are too long for registers, or are short runs that interleave.
//
// A *slab* is the GROUPS rows that lie side by side, as COLUMNS boxes at each of their positions. A
// *tile* is a part of a slab's positions, and a thread keeps to one column of it. A block
// SUMMARIZES a tile, MERGES the summaries of a slab's tiles, or APPLIES the result to a tile.
//
// Those are three launches, unless blocks can wait for earlier ones. Then each block summarises its
// own tile and normalises the one that came `lag` tiles before, which is still in the L2 cache.

#define IS_FUSED (SUMMARIZES && APPLIES)
#define LINES (THREADS / COLUMNS)
// Element e of a box is in the thread's channel e % CHANNELS, and GROUP_CHANNELS of those that lie
// side by side make a group.
#define GROUP_CHANNELS (COLUMNS * CHANNELS / GROUPS)
#define EACH_CHUNK for (index_t chunk = begin + line; chunk < end; chunk += BOXES * LINES)
#define POSITION (chunk + box * LINES)
// A thread reads the last position in place of those that it lacks, so its loads need no branch.
#define READ_POSITION (POSITION < end ? POSITION : end - 1)
#define LOCATE_TILE(tile)                                                      \
  const index_t slab = (tile) / $parts, begin = (tile) % $parts * $part_positions; \
  const index_t end = begin + lesser($part_positions, $positions - begin);     \
  index_t t = slab

KERNEL(image_norm)($parameters) {
  SHARED Summary of_threads[CHANNELS][THREADS];
  SHARED Normalizer of_groups[GROUPS];
  SHARED real partial[2 * THREADS];
  GLOBAL Summary* summaries = (GLOBAL Summary*)$summaries;
  GLOBAL Normalizer* normalizers = (GLOBAL Normalizer*)$normalizers;
  const index_t block = $first_block + BLOCK_ID;
  const int line = THREAD_ID / COLUMNS, column = THREAD_ID % COLUMNS;
  const int lane = THREAD_ID % THREADS_PER_GROUP;
  // Threads past the last group repeat its work, since they must take part in the barriers.
  const int group = lesser(THREAD_ID / THREADS_PER_GROUP, GROUPS - 1);
  const bool leads_group = THREAD_ID == group * THREADS_PER_GROUP;
  const real per_position = GROUP_CHANNELS * (BOX / CHANNELS);
  real cached[BOXES][BOX];
  ENTER();

#if SUMMARIZES
  if (block < $tiles) {
    LOCATE_TILE(block);
    $locate_slab
    Summary own[CHANNELS];
    UNROLL for (int c = 0; c < CHANNELS; c++) own[c] = empty_summary();
    if (line < LINES) EACH_CHUNK {
      int boxes = 0;
      UNROLL for (int box = 0; box < BOXES; box++) {
        boxes += POSITION < end;
        t = READ_POSITION;
        $locate_position
        real* values = cached[box];
        $load_box
      }
      const real count = boxes * (BOX / CHANNELS), total = own[0].count + count;
      const real reciprocal = 1 / count, share = count / total, weight = own[0].count * share;
      UNROLL for (int c = 0; c < CHANNELS; c++) {
        real mean = 0;
        UNROLL for (int box = 0; box < BOXES; box++) {
          UNROLL for (int e = c; e < BOX; e += CHANNELS) if (box < boxes) mean += cached[box][e];
        }
        mean *= reciprocal;
        const real distance = mean - own[c].mean;
        real squares = fma(distance * weight, distance, own[c].squares);
        UNROLL for (int box = 0; box < BOXES; box++) {
          UNROLL for (int e = c; e < BOX; e += CHANNELS) {
            const real deviation = cached[box][e] - mean;
            if (box < boxes) squares = fma(deviation, deviation, squares);
          }
        }
        own[c].count = total, own[c].mean += distance * share, own[c].squares = squares;
      }
    }
    UNROLL for (int c = 0; c < CHANNELS; c++) of_threads[c][THREAD_ID] = own[c];
    BARRIER();

    Summary shares[SHARES], whole = {(real)(end - begin) * per_position, 0, 0};
    UNROLL for (int i = 0; i < SHARES; i++) {
      const u32 place = i * THREADS_PER_GROUP + lane;
      const u32 across = group * GROUP_CHANNELS + place % GROUP_CHANNELS;
      const u32 thread = place / GROUP_CHANNELS * COLUMNS + across / CHANNELS;
      shares[i] = empty_summary();
      if (place < LINES * GROUP_CHANNELS) shares[i] = of_threads[across % CHANNELS][thread];
      whole.mean = fma(shares[i].count, shares[i].mean, whole.mean);
    }
    whole.mean = group_sum(whole.mean, partial) / whole.count;
    UNROLL for (int i = 0; i < SHARES; i++) whole.squares += squares_about(shares[i], whole.mean);
    whole.squares = group_sum(whole.squares, partial + THREADS);
    if (leads_group) summaries[block * GROUPS + group] = whole;
#if IS_FUSED
    arrive($counters, slab);
#endif
  }
#endif

#if MERGES
  if (!IS_FUSED || (block < $tiles && (block + 1) % $parts == 0)) {
    const index_t slab = IS_FUSED ? block / $parts : block;
#if IS_FUSED
    await_arrivals($counters, slab, $parts);
#endif
    Summary own = empty_summary();
    for (index_t first = lane; first < $parts; first += SUMMARIES_AT_ONCE * THREADS_PER_GROUP) {
      Summary some[SUMMARIES_AT_ONCE];
      UNROLL for (int i = 0; i < SUMMARIES_AT_ONCE; i++) {
        const index_t part = first + i * THREADS_PER_GROUP;
        some[i] = empty_summary();
        if (part < $parts) some[i] = summaries[(slab * $parts + part) * GROUPS + group];
      }
      UNROLL for (int i = 0; i < SUMMARIES_AT_ONCE; i++) own = merged(own, some[i]);
    }
    const Summary whole = merged_in_group(own, (real)$positions * per_position, partial);
    if (leads_group) normalizers[slab * GROUPS + group] = normalizer_of(whole, own, $eps);
#if IS_FUSED
    arrive($counters, slab);
#endif
  }
#endif

#if APPLIES
  if (block >= $lag) {
    // A launch of its own starts with the tiles that were read last, and may still be cached.
    LOCATE_TILE(IS_FUSED ? block - $lag : $tiles - 1 - block);
    $locate_slab
#if IS_FUSED
    await_arrivals($counters, slab, $parts + 1);
#endif
    if (THREAD_ID < GROUPS) of_groups[THREAD_ID] = normalizers[slab * GROUPS + THREAD_ID];
    BARRIER();
    Normalizer own[CHANNELS];
    UNROLL for (int c = 0; c < CHANNELS; c++)
      own[c] = of_groups[(column * CHANNELS + c) / GROUP_CHANNELS];
    if (line < LINES) EACH_CHUNK {
      UNROLL for (int box = 0; box < BOXES; box++) {
        t = READ_POSITION;
        $locate_position
        real* values = cached[box];
        $reload_box
      }
      UNROLL for (int box = 0; box < BOXES; box++) {
        t = READ_POSITION;
        $locate_position
        real* values = cached[box];
        UNROLL for (int e = 0; e < BOX; e++) values[e] = normalized(values[e], own[e % CHANNELS]);
        $apply_stages
      }
      UNROLL for (int box = 0; box < BOXES; box++) {
        t = READ_POSITION;
        $locate_position
        real* values = cached[box];
        if (POSITION < end) {
          $store_box
        }
      }
    }
  }
#endif
}
