// Defines `find_tile`, which gives a block its tile of queries for one round, if it has one.
//
// The heads go in sections whose keys and values fit L2. In a section the last queries go first,
// since they see the most keys, and each round runs against the last, which evens out the work.
const auto find_tile = [&](index_t round, Tile& tile) {
  const index_t t = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (t >= $all_heads * $query_tiles) return false;
  const index_t first_head = t / ($section * $query_tiles) * $section;
  const index_t heads = min($section, $all_heads - first_head);
  const index_t within = t - first_head * $query_tiles, head = first_head + within % heads;
  const index_t batch = tile.batch = head / $heads;
  tile.head = head % $heads;
  tile.query = ($query_tiles - 1 - within / heads) * BLOCK_M;
  tile.keys = $keys;
  tile.first_key = first_key(tile.keys, tile.query) / BLOCK_N * BLOCK_N;
  // Queries that see no key still get one tile, all of which is hidden.
  const int last_query = min(tile.query + BLOCK_M, int($queries)) - 1;
  tile.end_key = max(end_key(tile.keys, last_query), tile.first_key + 1);
  return true;
};
