#include "attention/work.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace vlfast::attention {
namespace {

int size(Range range) { return range.end - range.start; }

// The smallest range that holds every range of `rows`; empty ones do not count.
Range span(const std::vector<Range>& ranges, Range rows) {
  Range all = {};
  for (int row = rows.start; !ranges.empty() && row < rows.end; ++row) {
    const Range one = ranges[row];
    if (!size(one)) continue;
    all = size(all) ? Range{std::min(all.start, one.start), std::max(all.end, one.end)} : one;
  }
  return all;
}

// The queries' half of the work, or the keys'.
struct Side {
  int rows;
  std::vector<Range> ranges;
  std::vector<Tile> tiles;

  Side(int rows, bool has_own) : rows(rows), ranges(has_own ? rows : 0) {}

  void add(Range segment, Range common) {
    for (int start = segment.start; start < segment.end; start += kTileRows) {
      const Range part = {start, std::min(start + kTileRows, segment.end)};
      tiles.push_back({part, common, span(ranges, part), {}});
    }
  }

  // Pads the list to the most tiles that so many calls of add() can make, and marks the filler.
  void finish(int64_t segments) {
    tiles.resize((rows + std::max<int64_t>(segments, 1) * (kTileRows - 1)) / kTileRows);
    std::vector<bool> covered(rows);
    for (const Tile& tile : tiles) {
      std::fill(covered.begin() + tile.rows.start, covered.begin() + tile.rows.end, true);
    }
    for (int row = 0; row < rows; ++row) {
      if (!covered[row]) tiles[row / kTileRows].filler[row % kTileRows / 32] |= 1u << row % 32;
    }
  }
};

// Own ranges never move backwards, so a key's owners lie between its first and its last.
void find_owners(Range run, const std::vector<Range>& own, std::vector<Range>& owners) {
  for (int query = run.start, done = 0; query < run.end; ++query) {
    for (int key = std::max(own[query].start, done); key < own[query].end; done = ++key) {
      owners[key].start = query;
    }
  }
  for (int query = run.end - 1, done = INT32_MAX; query >= run.start; --query) {
    for (int key = std::min(own[query].end, done) - 1; key >= own[query].start; done = key--) {
      owners[key].end = query + 1;
    }
  }
}

void require(bool holds, const char* unit, int index, const char* rule) {
  if (holds) return;
  throw std::invalid_argument("Attention plan, " + std::string(unit) + " " + std::to_string(index) +
                              ": " + rule + ".");
}

template <class T>
void append(std::vector<int32_t>& words, const std::vector<T>& items) {
  if (items.empty()) return;
  const size_t at = words.size();
  words.resize(at + items.size() * sizeof(T) / sizeof(int32_t));
  std::memcpy(&words[at], items.data(), items.size() * sizeof(T));
}

}  // namespace

Work build_work(const Run* runs, int run_count, const Range* own, int query_rows, int key_rows) {
  Side queries(query_rows, own), keys(key_rows, own);
  int query_end = 0, key_end = 0;  // of the runs so far
  for (int i = 0; i < run_count; ++i) {
    const Run run = runs[i];
    if (run.queries.start == run.queries.end) continue;
    require(query_end <= run.queries.start && run.queries.start < run.queries.end &&
                run.queries.end <= query_rows,
            "run", i, "its queries must follow the previous run's and lie within query_rows");
    require(run.keys.start < run.keys.end, "run", i, "it has queries but no common key");
    require(key_end <= run.keys.start && run.keys.end <= key_rows, "run", i,
            "its keys must follow the previous run's and lie within key_rows");

    Range last = {run.keys.end, run.keys.end};
    for (int row = run.queries.start; own && row < run.queries.end; ++row) {
      const Range range = own[row];
      if (range.start == range.end) continue;
      require(range.start < range.end && range.end <= key_rows, "row", row,
              "its own range must ascend and lie within key_rows");
      require(last.start <= range.start && last.end <= range.end, "row", row,
              "its own range must follow the common range and never move backwards");
      queries.ranges[row] = last = range;
    }
    query_end = run.queries.end;
    key_end = last.end;

    if (own) find_owners(run.queries, queries.ranges, keys.ranges);
    queries.add(run.queries, run.keys);
    keys.add(run.keys, run.queries);
    keys.add(span(queries.ranges, run.queries), {});
  }

  // A context's keys meet ten times as many queries as an option's. Longest first leaves no tail.
  std::stable_sort(keys.tiles.begin(), keys.tiles.end(),
                   [](const Tile& a, const Tile& b) { return size(a.common) > size(b.common); });
  queries.finish(run_count);
  keys.finish(int64_t{run_count} * (own ? 2 : 1));

  Work work = {{}, static_cast<int>(queries.tiles.size()), static_cast<int>(keys.tiles.size())};
  append(work.words, queries.tiles);
  append(work.words, keys.tiles);
  append(work.words, queries.ranges);
  append(work.words, keys.ranges);
  return work;
}

}  // namespace vlfast::attention
