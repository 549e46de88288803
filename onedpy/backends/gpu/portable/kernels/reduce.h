// Reductions across the THREADS_PER_GROUP neighbouring threads that share a group of elements.

#ifndef WAVE
#define WAVE 1
#define SHUFFLE_XOR(value, lanes) (value)
#endif

#define GROUPS_PER_BLOCK (THREADS / THREADS_PER_GROUP)

// Defines `name(value, partial)`, which gives all the group's threads their combined values, always
// combined in the same order. `partial` has room for a value from each thread of the block, and
// every one of them must make the call. A barrier must come before it is used again.
#define DEFINE_REDUCTION(name, type, combine)                                         \
  FUNCTION type name(type value, SHARED_POINTER type* partial) {                      \
    UNROLL for (int lanes = 1; lanes < THREADS_PER_GROUP && lanes < WAVE; lanes *= 2) { \
      const type other = SHUFFLE_XOR(value, lanes);                                   \
      value = combine(value, other);                                                  \
    }                                                                                 \
    if (THREADS_PER_GROUP <= WAVE) return value;                                      \
    const int lane = THREAD_ID % THREADS_PER_GROUP;                                   \
    SHARED_POINTER type* own = partial + THREAD_ID;                                   \
    *own = value;                                                                     \
    BARRIER();                                                                        \
    for (int other = THREADS_PER_GROUP / 2; other >= WAVE; other /= 2) {              \
      if (lane < other) *own = combine(*own, own[other]);                             \
      BARRIER();                                                                      \
    }                                                                                 \
    return own[-lane];                                                                \
  }

#ifdef MAXIMA
DEFINE_REDUCTION(group_max, real, fmax)

// MAXIMA is 1 for the amax, or 2 for the largest magnitude of each sign.
FUNCTION void reduce_maxima(real* maxima, SHARED_POINTER real* partial) {
  UNROLL for (int j = 0; j < MAXIMA; j++) maxima[j] = group_max(maxima[j], partial + j * THREADS);
}
#endif
