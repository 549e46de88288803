// A reduction's summary is the total of its terms, which starts as IDENTITY and grows by COMBINE.

#define ENTER_ROWS ENTER

typedef real Summary;

FUNCTION Summary empty_summary() { return IDENTITY; }
FUNCTION Summary merged(Summary a, Summary b) { return COMBINE(a, b); }

DEFINE_REDUCTION(group_total, real, merged, THREADS_PER_GROUP)

FUNCTION Summary summarize(real terms[BOXES][BOX], int boxes) {
  Summary s = empty_summary();
  UNROLL for (int box = 0; box < BOXES; box++) {
    Summary total = terms[box][0];
    UNROLL for (int e = 1; e < BOX; e++) total = merged(total, terms[box][e]);
    if (box < boxes) s = merged(s, total);
  }
  return s;
}

FUNCTION Summary merged_in_group(Summary own, real count, SHARED_POINTER real* partial) {
  return group_total(own, partial);
}
