// A counting sort in one launch, with no scratch and no atomics. Each block places the choices of
// one expert, and the last block those that belong elsewhere. Every block reads all the choices:
// those of earlier experts say where its run starts.

#define NONE 0xffffffffu
#define TEAM 16       // The prefix sum has two levels: within teams of threads, and among them.
#define IN_FLIGHT 16  // A thread issues so many loads before it waits for the first.

FUNCTION u32 bucket_of(i64 chosen, index_t first, index_t experts) {
  const u64 expert = (u64)chosen - first;
  return expert < experts ? (u32)expert : (u32)experts;
}

// Fills `buckets` with those of the thread's next choices, and with NONE past the last choice.
#define LOAD_BUCKETS(buckets, start)                                      \
  UNROLL for (int step = 0; step < IN_FLIGHT; step++) {                   \
    const index_t next = (start) + step * THREADS;                        \
    const index_t i = next < $choices ? next : (start);                   \
    const u32 bucket = bucket_of($chosen, $first, $experts);              \
    buckets[step] = next < $choices ? bucket : NONE;                      \
  }

KERNEL(route)($parameters) {
  ENTER();
  SHARED u32 own[THREADS], earlier[THREADS];
  SHARED u32 teams_own[THREADS / TEAM], teams_earlier[THREADS / TEAM];
  const u32 thread = THREAD_ID, expert = $first_block + BLOCK_ID, team = thread / TEAM;
  const bool is_here = expert < $experts;

  u32 buckets[IN_FLIGHT], matches = 0, before = 0;
  for (index_t start = thread; start < $choices; start += IN_FLIGHT * THREADS) {
    LOAD_BUCKETS(buckets, start)
    UNROLL for (int step = 0; step < IN_FLIGHT; step++) {
      matches += buckets[step] == expert, before += buckets[step] < expert;
    }
  }
  own[thread] = matches, earlier[thread] = before;
  BARRIER();
  u32 row = 0, team_earlier = 0, end = 0;
  UNROLL for (int j = 0; j < TEAM; j++) {
    row += j < thread % TEAM ? own[team * TEAM + j] : 0;
    team_earlier += earlier[team * TEAM + j];
  }
  if (thread % TEAM == TEAM - 1) teams_own[team] = row + matches, teams_earlier[team] = team_earlier;
  BARRIER();
  UNROLL for (int j = 0; j < THREADS / TEAM; j++) {
    row += teams_earlier[j] + (j < team ? teams_own[j] : 0);
    end += teams_earlier[j] + teams_own[j];
  }
  if (is_here && thread == 0) $store_end

  for (index_t start = thread; matches && start < $choices; start += IN_FLIGHT * THREADS) {
    if ($choices > IN_FLIGHT * THREADS) LOAD_BUCKETS(buckets, start)
    UNROLL for (int step = 0; step < IN_FLIGHT; step++) {
      if (buckets[step] != expert) continue;
      const index_t i = start + step * THREADS;
      const u32 token = is_here ? (u32)$token : NONE;
      $store_token
      $store_row
      row++, matches--;
    }
  }
}
