// What every attention kernel shares: which keys a query sees.

// The keys of one batch. A query's own key is its number plus `shift`.
typedef struct { int length, shift, window; } Keys;

FUNCTION Keys keys_of(int length, int capacity, int queries, int window) {
  length = saturate_int(length, 0, capacity);
  const Keys keys = {length, IS_TOP_LEFT ? 0 : length - queries, window};
  return keys;
}

// A query sees the keys from `first_key` up to `end_key`. Neither falls as the query rises.
FUNCTION int first_key(Keys keys, int query) {
  return HAS_WINDOW ? saturate_int(query + keys.shift + 1 - keys.window, 0, keys.length) : 0;
}
FUNCTION int end_key(Keys keys, int query) {
  return IS_CAUSAL ? saturate_int(query + keys.shift + 1, 0, keys.length) : keys.length;
}
FUNCTION bool sees(Keys keys, int query, int key) {
  return key >= first_key(keys, query) && key < end_key(keys, query);
}
