// Dynamic quantisation along rows in one pass. A group stays in its threads' registers, BOXES boxes
// to a thread, while they find its scale and any zero point.

KERNEL(quantize)($parameters) {
  ENTER_BEFORE_MATMUL();
  SHARED real partial[MAXIMA * THREADS];
  const int lane = THREAD_ID % THREADS_PER_GROUP;
  index_t t = ($first_block + BLOCK_ID) * GROUPS_PER_BLOCK + THREAD_ID / THREADS_PER_GROUP;
  // A thread with nothing to do reads the last group or box again, which changes no maximum: with
  // no branch among them, all its loads are in flight at once.
  const bool has_group = t < $groups;
  if (!has_group) t = $groups - 1;
  $locate_group
  const index_t begin = $group_begin, end = $group_end;  // These count boxes.

  real cached[BOXES][BOX];
  real maxima[MAXIMA] = {0};
  UNROLL for (int box = 0; box < BOXES; box++) {
    const index_t index = begin + box * THREADS_PER_GROUP + lane;
    const index_t column = (index < end ? index : end - 1) * BOX;
    real* values = cached[box];
    $load_box
    UNROLL for (int e = 0; e < BOX; e++) {
      const real x = values[e];
      $update_maxima
    }
  }
  reduce_maxima(maxima, partial);

  $declare_parameters
  if (has_group && lane == 0) {
    const bool is_padding = false;
    $store_parameters
  }
  UNROLL for (int box = 0; box < BOXES; box++) {
    const index_t index = begin + box * THREADS_PER_GROUP + lane, column = index * BOX;
    if (has_group && index < end) {
      real* values = cached[box];
      quantize_box(values, maxima, scale, zero_point);
      $store_box
    }
  }
}
