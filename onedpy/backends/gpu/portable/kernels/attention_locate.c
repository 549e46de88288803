// This part of an attention kernel finds the block's rows and its part of their keys. A *row* is
// one query of one head. Heads that share their keys are neighbours, so that a key serves them all.

index_t t = $first_block + BLOCK_ID;
const int part = t % $parts;
t /= $parts;
const index_t first_row = t % $row_tiles * ROWS;
t /= $row_tiles;
const index_t kv_head = t % $kv_heads, batch = t / $kv_heads;
const int rows = $rows - first_row < ROWS ? (int)($rows - first_row) : ROWS;

// A row that the block lacks stands for its last one.
#define ROW(r) (first_row + ((r) < rows ? (r) : rows - 1))
#define LOCATE_ROW(r) \
  const index_t query = ROW(r) / $group, head = kv_head * $group + ROW(r) % $group
