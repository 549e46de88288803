// A team is TEAM neighbouring threads that share one group of elements.

#ifndef WAVE
#define WAVE 1
#define SHUFFLE_XOR(value, lanes) (value)
#endif

// The largest of the team's values, in each of its threads. Every thread of the block must call it.
FUNCTION real team_max(real x, SHARED_POINTER real* partial) {
  UNROLL for (int lanes = 1; lanes < TEAM && lanes < WAVE; lanes *= 2) {
    x = fmax(x, SHUFFLE_XOR(x, lanes));
  }
#if TEAM > WAVE
  const int thread = THREAD_ID, lane = thread % TEAM;
  partial[thread] = x;
  BARRIER();
  for (int other = TEAM / 2; other >= WAVE; other /= 2) {
    if (lane < other) partial[thread] = fmax(partial[thread], partial[thread + other]);
    BARRIER();
  }
  x = partial[thread - lane];
#endif
  return x;
}
