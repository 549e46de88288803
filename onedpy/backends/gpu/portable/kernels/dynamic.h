// Dynamic quantisation of a group of values, which THREADS_PER_SCALE neighbouring threads share.

#ifndef THREADS_PER_SCALE
#define THREADS_PER_SCALE THREADS_PER_GROUP
#endif

DEFINE_REDUCTION(largest_magnitude, real, fmax, THREADS_PER_SCALE)

// MAXIMA is 1 for the amax, or 2 for the largest magnitude of each sign.
FUNCTION void reduce_maxima(real* maxima, SHARED_POINTER real* partial) {
  UNROLL for (int j = 0; j < MAXIMA; j++)
    maxima[j] = largest_magnitude(maxima[j], partial + j * THREADS);
}

#ifdef BOX
// This is 2^60. With the scale and the values within it, and the scale above its inverse,
// fast_divide cannot overflow, and underflows only where a narrow dst would hold 0 anyway.
#define SAFE_MAX 1.1529215e18f

// x / scale, by the reciprocal and one Newton step. These are IEEE division's own steps, without
// the range checks and the reciprocal that it would repeat for every element.
FUNCTION real fast_divide(real x, real scale, real reciprocal) {
  const real estimate = x * reciprocal;
  return fma(-fma(estimate, scale, -x), reciprocal, estimate);
}

// Turns a box of the group into the values that are converted and stored.
FUNCTION void quantize_box(real* values, const real* maxima, real scale, real zero_point) {
  const real reciprocal = 1 / scale, amax = fmax(maxima[0], maxima[MAXIMA - 1]);
  if (NARROW_DST && amax < SAFE_MAX && scale < SAFE_MAX && reciprocal < SAFE_MAX) {
    UNROLL for (int e = 0; e < BOX; e++) values[e] = fast_divide(values[e], scale, reciprocal);
  } else {
    UNROLL for (int e = 0; e < BOX; e++) values[e] /= scale;
  }
  if (MAXIMA == 2) {
    UNROLL for (int e = 0; e < BOX; e++) values[e] += zero_point;
  }
}
#endif
