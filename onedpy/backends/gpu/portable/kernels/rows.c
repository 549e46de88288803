// Softmax, norms and reductions. THREADS_PER_GROUP threads share a part of a row, and take it a
// chunk at a time, which is BOXES boxes for each of them. A header says what a *summary* of some
// values is, and how summaries merge.
//
// A row of one chunk IS_CACHED in registers, so it is read once. A longer one is read twice. If it
// has several parts, one launch stores their summaries, and a second one merges those and finishes.
// But where the blocks of a CLUSTER can cache a part each, they exchange their summaries directly.

#define CHUNK (BOXES * THREADS_PER_GROUP)
#define EACH_CHUNK for (index_t chunk = begin; chunk < end; chunk += CHUNK)
#define BOX_INDEX (chunk + box * THREADS_PER_GROUP + lane)
// A thread reads the last box in place of those that it lacks. With no branch among them, all its
// loads are in flight at once.
#define READ_INDEX (BOX_INDEX < end ? BOX_INDEX : end - 1)

#if CLUSTER > 1
// With at least two blocks on an SM, the largest cluster fits even a slice of a card.
CLUSTER_KERNEL(rows, sizeof(real[BOXES][BOX]) <= 128 ? 4 : 2)
#else
KERNEL(rows)
#endif
($parameters) {
  SHARED real partial[2 * THREADS];
#ifdef MAXIMA
  SHARED real magnitudes[MAXIMA * THREADS];
#endif
  const int lane = THREAD_ID % THREADS_PER_GROUP;
  index_t t = ($first_block + BLOCK_ID) * GROUPS_PER_BLOCK + THREAD_ID / THREADS_PER_GROUP;
  const bool has_row = t < $groups;
  if (!has_row) t = $groups - 1;  // Such a thread must still take part in the block's barriers.
  const index_t part = $part, row = $row;
  t = row;
  $locate_row
  const index_t begin = part * $part_boxes;
  const index_t end = $row_boxes - begin < $part_boxes ? $row_boxes : begin + $part_boxes;
#if IS_CACHED
  const index_t chunk = begin;
  UNROLL for (int box = 0; box < BOXES; box++) {
    t = READ_INDEX;
    $locate_box
    $prefetch
  }
#endif
  ENTER_ROWS();

  real cached[BOXES][BOX];
  Summary summary = empty_summary();
#if MERGES_PARTS
  for (index_t other = lane; other < $parts; other += THREADS_PER_GROUP)
    summary = merged(summary, ((GLOBAL const Summary*)$summaries)[other * $rows + row]);
#else
#if !IS_CACHED
  EACH_CHUNK
#endif
  {
    int boxes = 0;
    UNROLL for (int box = 0; box < BOXES; box++) {
      boxes += BOX_INDEX < end;
      t = READ_INDEX;
      $locate_box
      real* values = cached[box];
      $load_box
      $take_terms
    }
    const Summary own = summarize(cached, boxes);
    summary = IS_CACHED ? own : merged(summary, own);
  }
#endif
  const real length = (real)($row_boxes * BOX), part_length = (real)((end - begin) * BOX);
  Summary whole = merged_in_group(summary, MERGES_PARTS ? length : part_length, partial);
#if CLUSTER > 1
  SHARED Summary of_block;
  if (lane == 0) of_block = whole;
  cluster_sync();
  whole = *map_shared_rank(&of_block, lane % CLUSTER);
  UNROLL for (int lanes = 1; lanes < CLUSTER; lanes *= 2) {
    // Both lanes of a pair merge in the same order, so that all get the same bits.
    Summary other = whole;
    UNROLL for (int i = 0; i < sizeof(other) / sizeof(real); i++)
      ((real*)&other)[i] = SHUFFLE_XOR(((real*)&whole)[i], lanes);
    whole = merged(lane & lanes ? other : whole, lane & lanes ? whole : other);
  }
#endif

#if STORES_PARTS
  if (has_row && lane == 0) ((GLOBAL Summary*)$summaries)[part * $rows + row] = whole;
#elif REDUCES
  if (has_row && lane == 0) {
    real x = $result;
    $epilogue
    $store
  }
#else
  const Normalizer normalizer = normalizer_of(whole, summary, $eps);
#if !IS_CACHED
  EACH_CHUNK
#endif
  {
#if !IS_CACHED
    UNROLL for (int box = 0; box < BOXES; box++) {
      t = READ_INDEX;
      $locate_box
      real* values = cached[box];
      $load_box
    }
#endif
    UNROLL for (int box = 0; box < BOXES; box++) {
      t = READ_INDEX;
      $locate_box
      real* values = cached[box];
      if (has_row && BOX_INDEX < end) {
        $store_residual
      }
      UNROLL for (int e = 0; e < BOX; e++) values[e] = normalized(values[e], normalizer);
      $apply_stages
    }

#ifdef MAXIMA
    // A scale serves the whole row, or else one box in each of some neighbouring threads.
    UNROLL for (int first = 0; first < BOXES; first += BOXES_PER_SCALE) {
      real maxima[MAXIMA] = {0};
      UNROLL for (int box = first; box < first + BOXES_PER_SCALE; box++) {
        UNROLL for (int e = 0; e < BOX; e++) {
          const real x = BOX_INDEX < end ? cached[box][e] : 0;
          $update_maxima
        }
      }
      if (first && THREADS_PER_SCALE > WAVE) BARRIER();
      reduce_maxima(maxima, magnitudes);
      $declare_parameters
      const index_t leader = first * THREADS_PER_GROUP + lane, group = leader / THREADS_PER_SCALE;
      if (has_row && leader < end && lane % THREADS_PER_SCALE == 0) {
        const bool is_padding = false;
        $store_parameters
      }
      UNROLL for (int box = first; box < first + BOXES_PER_SCALE; box++)
        quantize_box(cached[box], maxima, scale, zero_point);
    }
#endif

    UNROLL for (int box = 0; box < BOXES; box++) {
      if (has_row && BOX_INDEX < end) {
        t = BOX_INDEX;
        $locate_box
        real* values = cached[box];
        $store_box
      }
    }
  }
#endif
#if CLUSTER > 1
  cluster_sync_relaxed();  // A block must not exit while others may still read its summary.
#endif
}
