// Reductions across the THREADS_PER_GROUP neighbouring threads that share a group of elements.

#ifndef WAVE
#define WAVE 1
#define SHUFFLE_XOR(value, lanes) (value)
#endif

#define GROUPS_PER_BLOCK (THREADS / THREADS_PER_GROUP)
#define PLUS(a, b) ((a) + (b))

// Defines `name(value, partial)`, which gives `width` neighbouring threads their combined values,
// always combined in the same order. `partial` has room for a value from each thread of the block,
// and every one of them must make the call. A barrier must come before it is used again.
#define DEFINE_REDUCTION(name, type, combine, width)                                     \
  FUNCTION type name(type value, SHARED_POINTER type* partial) {                         \
    UNROLL for (int lanes = 1; lanes < (width) && lanes < WAVE; lanes *= 2) {            \
      const type other = SHUFFLE_XOR(value, lanes);                                      \
      value = combine(value, other);                                                     \
    }                                                                                    \
    if ((width) <= WAVE) return value;                                                   \
    const int lane = THREAD_ID % (width);                                                \
    SHARED_POINTER type* group = partial + (THREAD_ID - lane);                           \
    if (lane % WAVE == 0) group[lane / WAVE] = value;                                    \
    BARRIER();                                                                           \
    int count = (width) / WAVE;                                                          \
    for (; count > MAX_SERIAL_TERMS; count /= 2) {                                       \
      if (lane < count / 2) group[lane] = combine(group[lane], group[lane + count / 2]); \
      BARRIER();                                                                         \
    }                                                                                    \
    value = group[0];                                                                    \
    for (int other = 1; other < count; other++) value = combine(value, group[other]);    \
    return value;                                                                        \
  }
// Each thread combines up to this many values by itself, which is cheaper than more barriers.
#define MAX_SERIAL_TERMS 8
