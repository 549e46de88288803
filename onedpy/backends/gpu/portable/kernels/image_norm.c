// A norm whose rows are too long for registers, or are short runs that interleave.
//
// A *slab* is the GROUPS rows that lie side by side, as COLUMNS boxes at each of their positions. A
// *tile* is a part of a slab's positions. A thread keeps to one column of it, and takes one in
// every LINES positions. A block SUMMARIZES a tile, MERGES the summaries of a slab's tiles, and
// APPLIES the result to a tile.
//
// If a CLUSTER of blocks has a whole slab, each block reads its tile again while that is cached. A
// larger slab takes a launch for each phase, unless a block can wait for earlier ones. Then it
// summarises its own tile, and normalises the one from `lag` tiles before, which is still in L2.

#define IS_LAGGING (SUMMARIZES && APPLIES && !CLUSTER)
// A box is RUNS runs of elements, each within one group. At one position a group has GROUP_RUNS.
#define RUN (BOX / RUNS)
#define GROUP_RUNS (COLUMNS * RUNS / GROUPS)
#define SHARES ((LINES * GROUP_RUNS + THREADS_PER_GROUP - 1) / THREADS_PER_GROUP)
#define EACH_CHUNK(boxes) \
  for (index_t chunk = begin + line; has_place && chunk < end; chunk += (boxes) * LINES)
#define POSITION (chunk + box * LINES)
// A thread reads the last position in place of those that it lacks, so its loads need no branch.
#define READ_POSITION lesser(POSITION, end - 1)
#define PARTS (CLUSTER ? CLUSTER : $parts)
#define LOCATE_TILE(tile)                                                        \
  const index_t slab = (tile) / PARTS, begin = (tile) % PARTS * $part_positions; \
  const index_t end = begin + lesser($part_positions, $positions - begin);       \
  index_t t = slab

#if CLUSTER > 1
CLUSTER_KERNEL(image_norm, BLOCKS_PER_SM)
#elif defined(RESIDENT_KERNEL)
RESIDENT_KERNEL(image_norm, BLOCKS_PER_SM)
#else
KERNEL(image_norm)
#endif
($parameters) {
  SHARED Summary of_threads[RUNS][THREADS], of_tile[GROUPS];
  SHARED Normalizer of_slab[GROUPS];
  SHARED real partial[2 * THREADS];
  GLOBAL Summary* summaries = (GLOBAL Summary*)$summaries;
  GLOBAL Normalizer* normalizers = (GLOBAL Normalizer*)$normalizers;
  const index_t block = $first_block + BLOCK_ID;
  // Neighbouring threads read neighbouring boxes. Those that have no place stay idle.
  const u32 line = ARE_COLUMNS_APART ? THREAD_ID % LINES : THREAD_ID / COLUMNS;
  const u32 column = ARE_COLUMNS_APART ? THREAD_ID / LINES : THREAD_ID % COLUMNS;
  const bool has_place = THREAD_ID < LINES * COLUMNS;
  const u32 lane = THREAD_ID % THREADS_PER_GROUP;
  // Threads past the last group repeat its work, since they must take part in the barriers.
  const u32 group = lesser(THREAD_ID / THREADS_PER_GROUP, GROUPS - 1);
  const bool leads_group = THREAD_ID == group * THREADS_PER_GROUP;
  const real row_length = (real)$positions * (GROUP_RUNS * RUN);
  real cached[BOXES][BOX];
  ENTER();

#if SUMMARIZES
  if (!IS_LAGGING || block < $tiles) {
    LOCATE_TILE(block);
    $locate_slab
    Summary own[RUNS];
    UNROLL for (int r = 0; r < RUNS; r++) own[r] = empty_summary();
    EACH_CHUNK(BOXES) {
      real count = own[0].count;
      UNROLL for (int box = 0; box < BOXES; box++) {
        if (POSITION < end) count += RUN;
        t = READ_POSITION;
        $locate_position
        real* values = cached[box];
        $load_box
      }
      // Deviations from the mean so far, or else from the first value, are too small to cancel.
      const real reciprocal = 1 / count;
      UNROLL for (int r = 0; r < RUNS; r++) {
        const real pivot = own[r].count > 0 ? own[r].mean : cached[0][r * RUN];
        real sum = 0, squares = 0;
        UNROLL for (int box = 0; box < BOXES; box++) {
          UNROLL for (int e = r * RUN; e < (r + 1) * RUN; e++) {
            const real deviation = cached[box][e] - pivot;
            if (POSITION < end) sum += deviation, squares = fma(deviation, deviation, squares);
          }
        }
        const real shift = sum * reciprocal;
        own[r].count = count, own[r].mean = pivot + shift;
        own[r].squares += fma(-shift, sum, squares);
      }
    }

    Summary shares[SHARES];
#if GROUPS == 1
    shares[0] = own[0];
#else
    UNROLL for (int r = 0; r < RUNS; r++) of_threads[r][THREAD_ID] = own[r];
    BARRIER();
    UNROLL for (int i = 0; i < SHARES; i++) {
      const u32 share = i * THREADS_PER_GROUP + lane, run = group * GROUP_RUNS + share % GROUP_RUNS;
      shares[i] = empty_summary();
      if (share < LINES * GROUP_RUNS)
        shares[i] = of_threads[run % RUNS][share / GROUP_RUNS * COLUMNS + run / RUNS];
    }
#endif
    const real tile_length = (real)(end - begin) * (GROUP_RUNS * RUN);
    const Summary whole = all_merged_in_group(shares, SHARES, tile_length, partial);
    if (leads_group && CLUSTER) of_tile[group] = whole;
    if (leads_group && !CLUSTER) summaries[block * GROUPS + group] = whole;
#if IS_LAGGING
    arrive($counters, slab);
#endif
  }
#endif

#if CLUSTER > 1
  cluster_sync();
  if (THREAD_ID < GROUPS) {
    Summary tiles[CLUSTER], whole = {row_length, 0, 0};
    UNROLL for (int i = 0; i < CLUSTER; i++) tiles[i] = *map_shared_rank(of_tile + THREAD_ID, i);
    real shifts = 0;
    UNROLL for (int i = 1; i < CLUSTER; i++)
      shifts += tiles[i].count * (tiles[i].mean - tiles[0].mean);
    whole.mean = tiles[0].mean + shifts / row_length;
    UNROLL for (int i = 0; i < CLUSTER; i++) whole.squares += squares_about(tiles[i], whole.mean);
    of_slab[THREAD_ID] = normalizer_of(whole, whole, $eps);
  }
#elif CLUSTER
  if (leads_group) of_slab[group] = normalizer_of(of_tile[group], of_tile[group], $eps);
#elif MERGES
  if (!IS_LAGGING || (block < $tiles && (block + 1) % PARTS == 0)) {
    const index_t slab = IS_LAGGING ? block / PARTS : block;
#if IS_LAGGING
    await_arrivals($counters, slab, PARTS);
#endif
    Summary own = empty_summary();
    for (index_t first = lane; first < PARTS; first += SUMMARIES_AT_ONCE * THREADS_PER_GROUP) {
      Summary some[SUMMARIES_AT_ONCE];
      UNROLL for (int i = 0; i < SUMMARIES_AT_ONCE; i++) {
        const index_t part = first + i * THREADS_PER_GROUP;
        some[i] = empty_summary();
        if (part < PARTS) some[i] = summaries[(slab * PARTS + part) * GROUPS + group];
      }
      UNROLL for (int i = 0; i < SUMMARIES_AT_ONCE; i++) {
        if (some[i].count > 0) own = merged(own, some[i]);
      }
    }
    const Summary whole = merged_in_group(own, row_length, partial);
    if (leads_group) normalizers[slab * GROUPS + group] = normalizer_of(whole, own, $eps);
#if IS_LAGGING
    arrive($counters, slab);
#endif
  }
#endif

#if APPLIES
  if (!IS_LAGGING || block >= $lag) {
    // A launch of its own starts with the tiles that were read last, and may still be cached.
    LOCATE_TILE(CLUSTER ? block : IS_LAGGING ? block - $lag : $tiles - 1 - block);
    $locate_slab
#if IS_LAGGING
    await_arrivals($counters, slab, PARTS + 1);
#endif
    if (!CLUSTER && THREAD_ID < GROUPS) of_slab[THREAD_ID] = normalizers[slab * GROUPS + THREAD_ID];
    BARRIER();
    Normalizer own[RUNS];
    UNROLL for (int r = 0; r < RUNS; r++)
      own[r] = of_slab[GROUPS == 1 ? 0 : (column * RUNS + r) / GROUP_RUNS];
    EACH_CHUNK(APPLY_BOXES) {
      UNROLL for (int box = 0; box < APPLY_BOXES; box++) {
        t = READ_POSITION;
        $locate_position
        real* values = cached[box];
        $reload_box
      }
      UNROLL for (int box = 0; box < APPLY_BOXES; box++) {
        t = READ_POSITION;
        $locate_position
        real* values = cached[box];
        UNROLL for (int e = 0; e < BOX; e++) values[e] = normalized(values[e], own[e / RUN]);
        $apply_stages
      }
      // The stores come last, so that the boxes can share their loads of the stages' operands.
      UNROLL for (int box = 0; box < APPLY_BOXES; box++) {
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
#if CLUSTER > 1
  cluster_sync_relaxed();  // A block must not exit while others may still read its summaries.
#endif
}
