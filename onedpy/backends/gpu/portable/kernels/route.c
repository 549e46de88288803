// A counting sort in one launch, with no scratch and no atomics. Each block places the choices of
// one expert, and the last block those that belong elsewhere. Every block reads all the choices:
// those of earlier experts say where its run starts.

#define NONE 0xffffffffu
#define TEAM 16       // The prefix sum has two levels: within teams of threads, and among them.
#define KEPT_MASKS 16  // The batches after these are scanned a second time.

FUNCTION u32 bucket_of(i64 chosen, index_t first, index_t experts) {
  const u64 expert = (u64)chosen - first;
  return expert < experts ? (u32)expert : (u32)experts;
}

// A thread takes its choices in batches. This sets a bit of `mask` for each one of the batch at
// `start` that is the block's, and adds those of earlier experts to `before`.
#define SCAN_BATCH()                                             \
  i64 chosen[BATCH];                                             \
  UNROLL for (int step = 0; step < BATCH; step++) {              \
    const index_t next = start + step * THREADS;                 \
    const index_t i = next < $choices ? next : 0;                \
    chosen[step] = $chosen;                                      \
  }                                                              \
  UNROLL for (int step = 0; step < BATCH; step++) {              \
    const bool exists = start + step * THREADS < $choices;       \
    const u32 bucket = bucket_of(chosen[step], $first, $experts); \
    const u32 is_match = exists && bucket == expert;             \
    mask |= is_match << step, matches += is_match;               \
    before += exists && bucket < expert;                         \
  }

DEEP_KERNEL(route)($parameters) {
  ENTER();
  SHARED u32 own[THREADS], earlier[THREADS];
  SHARED u32 teams_own[THREADS / TEAM], teams_earlier[THREADS / TEAM];
  SHARED u16 masks[KEPT_MASKS][THREADS];
  const u32 thread = THREAD_ID, expert = $first_block + BLOCK_ID, team = thread / TEAM;
  const bool is_here = expert < $experts;

  u32 matches = 0, before = 0;
#pragma unroll 1
  for (index_t turn = 0; turn < $batches; turn++) {
    // The blocks start at different batches, or else they would all wait for the same part of L2.
    const index_t batch = (turn + expert) % $batches, start = batch * BATCH * THREADS + thread;
    u32 mask = 0;
    SCAN_BATCH()
    if (batch < KEPT_MASKS) masks[batch][thread] = (u16)mask;
  }
  own[thread] = matches, earlier[thread] = before;
  BARRIER();
  u32 row = 0, team_earlier = 0, end = 0;
  UNROLL for (int j = 0; j < TEAM; j++) {
    row += j < thread % TEAM ? own[team * TEAM + j] : 0;
    team_earlier += earlier[team * TEAM + j];
  }
  if (thread % TEAM == TEAM - 1) {
    teams_own[team] = row + matches, teams_earlier[team] = team_earlier;
  }
  BARRIER();
  UNROLL for (int j = 0; j < THREADS / TEAM; j++) {
    row += teams_earlier[j] + (j < team ? teams_own[j] : 0);
    end += teams_earlier[j] + teams_own[j];
  }
  if (is_here && thread == 0) $store_end

#pragma unroll 1
  for (index_t batch = 0; batch < $batches; batch++) {
    const index_t start = batch * BATCH * THREADS + thread;
    u32 mask = batch < KEPT_MASKS ? masks[batch][thread] : 0;
    if (batch >= KEPT_MASKS) {
      SCAN_BATCH()
    }
#pragma unroll 1
    for (; mask; mask &= mask - 1, row++) {
      const u32 step = (as_uint((float)(mask & -mask)) >> 23) - 127;  // This is its lowest bit.
      const index_t i = start + step * THREADS;
      const u32 token = is_here ? (u32)$token : NONE;
      $store_token
      $store_row
    }
  }
}
