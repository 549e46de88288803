// A softmax's summary is the largest value, and the sum of the exponentials relative to it.

#define ENTER_ROWS ENTER
// A cached row is replaced by those exponentials, so that each is computed only once.
#define KEEPS_POWERS (IS_CACHED && !IS_LOG)

typedef struct { real largest, total; } Summary;
typedef struct { real shift, factor; } Normalizer;

DEFINE_REDUCTION(group_max, real, fmax, THREADS_PER_GROUP)
DEFINE_REDUCTION(group_sum, real, PLUS, THREADS_PER_GROUP)

FUNCTION real total_below(Summary s, real largest) {
  return s.total * exp(s.largest - shift_for(largest));
}

FUNCTION Summary empty_summary() {
  const Summary s = {-F32_INFINITY, 0};
  return s;
}

FUNCTION Summary summarize(real values[BOXES][BOX], int boxes) {
  Summary s = empty_summary();
  UNROLL for (int box = 0; box < BOXES; box++) {
    real largest = s.largest;
    UNROLL for (int e = 0; e < BOX; e++) largest = fmax(largest, values[box][e]);
    if (box < boxes) s.largest = largest;
  }
  UNROLL for (int box = 0; box < BOXES; box++) {
    real total = 0;
    UNROLL for (int e = 0; e < BOX; e++) {
      const real power = exp(values[box][e] - shift_for(s.largest));
      total += power;
      if (KEEPS_POWERS) values[box][e] = power;
    }
    if (box < boxes) s.total += total;
  }
  return s;
}

FUNCTION Summary merged(Summary a, Summary b) {
  const real largest = fmax(a.largest, b.largest);
  const Summary s = {largest, total_below(a, largest) + total_below(b, largest)};
  return s;
}

FUNCTION Summary merged_in_group(Summary own, real count, SHARED_POINTER real* partial) {
  const real largest = group_max(own.largest, partial);
  const Summary s = {largest, group_sum(total_below(own, largest), partial + THREADS)};
  return s;
}

FUNCTION Normalizer normalizer_of(Summary whole, Summary own, real eps) {
  const real share = KEEPS_POWERS ? exp(own.largest - whole.largest) : 1;
  const Normalizer n = {whole.largest, IS_LOG ? log(whole.total) : share / whole.total};
  return n;
}

FUNCTION real normalized(real x, Normalizer n) {
  return IS_LOG ? x - n.shift - n.factor : (KEEPS_POWERS ? x : exp(x - n.shift)) * n.factor;
}
