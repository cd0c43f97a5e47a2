// Products of small float32 matrices that lie in the cache. For _simd.cpp files.
#pragma once

#include "cpu/vectors.h"

namespace vlfast::cpu {
namespace {

// A matrix that is read an element at a time, so that it may lie either way round.
struct Scalars {
  const float* data;
  int64_t row_step, column_step;
};

// A matrix whose rows are whole vectors.
struct Vectors {
  float* data;
  int64_t stride;

  VLFAST_INLINE float* row(int64_t index) const { return data + index * stride; }
  VLFAST_INLINE Vectors from_row(int64_t index) const { return {row(index), stride}; }
  VLFAST_INLINE Scalars scalars() const { return {data, stride, 1}; }
  VLFAST_INLINE Scalars transposed() const { return {data, 1, stride}; }
};

// Fetches the rows that the next products will need, a few between tiles. They are too short and
// too far apart for the processor to foresee, and fetching them all at once would stall it.
class Lookahead {
 public:
  VLFAST_INLINE explicit Lookahead(int row_bytes) : row_bytes_(row_bytes) {}

  VLFAST_INLINE void clear() { next_ = count_ = credit_ = 0; }
  // At most kMostParts times after `clear`.
  VLFAST_INLINE void add(const char* row, int64_t stride, int rows) {
    if (rows) queue_[count_++] = {row, stride, rows};
  }

  // Follows so many multiplications of vectors.
  VLFAST_INLINE void advance(int work) {
    if (next_ == count_) return;
    for (credit_ += work * kBytesPerWork; credit_ > 0 && next_ < count_; credit_ -= row_bytes_) {
      Rows& rows = queue_[next_];
      for (int at = 0; at < row_bytes_; at += 64) __builtin_prefetch(rows.next + at);
      if (--rows.count) {
        rows.next += rows.stride;
      } else {
        ++next_;
      }
    }
  }

 private:
  static constexpr int kBytesPerWork = kLanes / 4;  // a cache line every 16 cycles with AVX2
  static constexpr int kMostParts = 12;
  struct Rows {
    const char* next;
    int64_t stride;
    int count;
  };

  const int row_bytes_;
  Rows queue_[kMostParts];
  int next_ = 0, count_ = 0, credit_ = 0;
};

// A tile of the result stays in registers, beside one row of the right matrix and one scalar.
#if VLFAST_LANES == 16 || defined(__aarch64__)  // with 32 registers
constexpr int kTileVectors = 4, kTileSums = 24;
#else
constexpr int kTileVectors = 3, kTileSums = 12;
#endif

constexpr int tile_rows(int vectors) { return kTileSums / vectors < 8 ? kTileSums / vectors : 8; }

template <int kRows, int kVectors>
VLFAST_INLINE void tile(Scalars left, Vectors right, Vectors out, int depth, bool add) {
  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  }
  do {
    Floats row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) row[v] = load(right.data + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const float scalar = left.data[r * left.row_step];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += scalar * row[v];
    }
    left.data += left.column_step;
    right.data += right.stride;
  } while (--depth);
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* target = out.row(r) + v * kLanes;
      store(target, add ? load(target) + sums[r][v] : sums[r][v]);
    }
  }
}

struct Product {
  Scalars left;   // [rows, depth]
  Vectors right;  // [depth, columns]
  Vectors out;    // [rows, columns]
  int rows, depth;
  bool add;  // to what `out` holds
};

// Covers the product's rows with tiles of kRows rows, and then of fewer. A tile of very few rows
// would wait on its own sums, so the last ones share the remainder evenly.
template <int kVectors, int kRows = tile_rows(kVectors)>
void panel(Product p, Lookahead& lookahead) {
  for (int tiles = (p.rows + kRows - 1) / kRows; p.rows > tiles * (kRows - 1); --tiles) {
    lookahead.advance(kRows * kVectors * p.depth);
    tile<kRows, kVectors>(p.left, p.right, p.out, p.depth, p.add);
    p.left.data += kRows * p.left.row_step;
    p.out = p.out.from_row(kRows);
    p.rows -= kRows;
  }
  if constexpr (kRows > 1) {
    if (p.rows) panel<kVectors, kRows - 1>(p, lookahead);
  }
}

// Each element is summed in the order of the depth, so its bits depend on no other size.
void multiply(Product p, int columns, Lookahead& lookahead) {
  if (!p.rows || !p.depth) return;
  int vectors = whole_vectors(columns) / kLanes;
  for (int panels = (vectors + kTileVectors - 1) / kTileVectors; panels; --panels) {
    const int count = (vectors + panels - 1) / panels;
    if (count == 1) panel<1>(p, lookahead);
    if (count == 2) panel<2>(p, lookahead);
    if (count == 3) panel<3>(p, lookahead);
    if (count == 4) panel<kTileVectors>(p, lookahead);
    p.right.data += count * kLanes, p.out.data += count * kLanes;
    vectors -= count;
  }
}

// Sums the depth in short stretches, which is slower but rounds less.
void multiply_finely(Product p, int columns, Lookahead& lookahead) {
  constexpr int kStretch = 8;
  for (int rest = p.depth; rest > 0; rest -= kStretch, p.add = true) {
    p.depth = rest < kStretch ? rest : kStretch;
    multiply(p, columns, lookahead);
    p.left.data += p.depth * p.left.column_step;
    p.right = p.right.from_row(p.depth);
  }
}

}  // namespace
}  // namespace vlfast::cpu
