// A plan as the kernels read it: one int32 array of
//
//   Tile  [query_tiles]  queries, and the keys that they see
//   Tile  [key_tiles]    keys, and the queries that see them
//   Range [query_rows]   each query's own keys                  (only in a plan with own ranges)
//   Range [key_rows]     the span of queries that own each key  (likewise)
//
// Tile counts are upper bounds that depend only on sizes. The unused tiles come last, and are
// empty.
#pragma once

#include <cstdint>
#include <vector>

namespace vlfast::attention {

constexpr int kTileRows = 64;

struct Range {
  int32_t start, end;
};

struct Run {
  Range queries, keys;
};

// One block's work for one head.
struct Tile {
  Range rows;    // at most kTileRows
  Range common;  // the other side's rows that pair with all of these
  Range own;     // the span of those that pair with some
  // Apart from that, bit i of tile n says that row n·kTileRows + i is in no tile and needs zeros.
  uint32_t filler[2];
};

struct Work {
  std::vector<int32_t> words;
  int query_tiles, key_tiles;
};

// `own` is null or has query_rows entries. Throws std::invalid_argument for a malformed plan.
Work build_work(const Run* runs, int run_count, const Range* own, int query_rows, int key_rows);

}  // namespace vlfast::attention
