// A norm's summary is a count, a mean and the sum of squared deviations from that mean, which
// unlike a sum of squares does not cancel when the mean is large. With IS_RMS the mean stays 0.
// A mean is found as a shift from a nearby value. That of a constant row is then exact, as it must
// be, since 1 / sqrt(eps) would magnify an error of one ulp.

#define ENTER_ROWS ENTER_BEFORE_MATMUL

typedef struct { real count, mean, squares; } Summary;
typedef struct { real mean, factor; } Normalizer;

DEFINE_REDUCTION(group_sum, real, PLUS, THREADS_PER_GROUP)

FUNCTION real squares_about(Summary s, real mean) {
  const real distance = s.mean - mean;
  return IS_RMS || s.count == 0 ? s.squares : s.squares + s.count * distance * distance;
}

FUNCTION Summary empty_summary() {
  const Summary s = {0, 0, 0};
  return s;
}

FUNCTION Summary summarize(real values[BOXES][BOX], int boxes) {
  Summary s = {(real)(boxes * BOX), 0, 0};
  real shifts = 0;
  UNROLL for (int box = 0; !IS_RMS && box < BOXES; box++) {
    real sum = 0;
    UNROLL for (int e = 0; e < BOX; e++) sum += values[box][e] - values[0][0];
    if (box < boxes) shifts += sum;
  }
  if (!IS_RMS && boxes) s.mean = values[0][0] + shifts / s.count;
  UNROLL for (int box = 0; box < BOXES; box++) {
    real sum = 0;
    UNROLL for (int e = 0; e < BOX; e++) {
      const real deviation = values[box][e] - s.mean;
      sum = fma(deviation, deviation, sum);
    }
    if (box < boxes) s.squares += sum;
  }
  return s;
}

FUNCTION Summary merged(Summary a, Summary b) {
  const real count = a.count + b.count;
  const real mean = IS_RMS || count == 0 ? 0 : a.mean + (b.mean - a.mean) * (b.count / count);
  const Summary s = {count, mean, squares_about(a, mean) + squares_about(b, mean)};
  return s;
}

// Merges a thread's `n` summaries with those of its group, which has `count` values in all. That
// is 0 for an empty tile. The sums take turns at the two halves of `partial`, so that the barrier
// in one of them frees the other half.
FUNCTION Summary
all_merged_in_group(const Summary* own, int n, real count, SHARED_POINTER real* partial) {
  Summary s = {count, 0, 0};
  // The first round's mean is rough, and the second one shifts it.
  UNROLL for (int round = 0; !IS_RMS && round < 2; round++) {
    real shifts = 0;
    UNROLL for (int i = 0; i < n; i++) shifts += own[i].count * (own[i].mean - s.mean);
    s.mean += group_sum(shifts, partial + round * THREADS) / fmax(count, (real)1);
  }
  UNROLL for (int i = 0; i < n; i++) s.squares += squares_about(own[i], s.mean);
  s.squares = group_sum(s.squares, partial);
  return s;
}

FUNCTION Summary merged_in_group(Summary own, real count, SHARED_POINTER real* partial) {
  return all_merged_in_group(&own, 1, count, partial);
}

FUNCTION Normalizer normalizer_of(Summary whole, Summary own, real eps) {
  const Normalizer n = {whole.mean, 1 / sqrt(whole.squares / whole.count + eps)};
  return n;
}

FUNCTION real normalized(real x, Normalizer n) { return (IS_RMS ? x : x - n.mean) * n.factor; }
