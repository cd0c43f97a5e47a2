// What the three attention passes share. A block takes one tile and one head. Each warp holds 16 of
// the tile's rows in registers, while the other side's rows pass through shared memory in fragments
// of 16. A warp skips every fragment that none of its rows pairs with.
#pragma once

#include <climits>
#include <type_traits>

#include "attention/attention.h"
#include "common/bf16.cuh"
#include "common/ptx.cuh"
#include "common/warp.cuh"

namespace vlfast::attention {

constexpr int kFragmentRows = 16;
constexpr int kWarps = kTileRows / kFragmentRows;
constexpr int kThreads = kWarps * kWarpSize;
constexpr float kLog2E = 1.4426950408889634f;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }

// A lane's share of a 16×16 product. Value [n][i] is at row_in_fragment(i / 2) and
// column_in_fragment(n, i).
using Scores = float[2][4];

__device__ __forceinline__ int row_in_fragment(int half) { return lane() / 4 + 8 * half; }
__device__ __forceinline__ int column_in_fragment(int n, int i) {
  return 8 * n + 2 * (lane() % 4) + i % 2;
}

// Calls visit(n, i) for each of a lane's Scores.
template <class Visit>
__device__ __forceinline__ void for_each_score(Visit visit) {
#pragma unroll
  for (int at = 0; at < 8; ++at) visit(at / 4, at % 4);
}

__device__ __forceinline__ uint32_t dropout_state(const Dropout& dropout, int direction, int head,
                                                  int query) {
  return dropout.query_state(direction, head, query);
}

// 16 rows of one head in shared memory. The padding spreads 8 rows over all 32 banks.
template <int kWidth>
struct alignas(16) SharedRows {
  static constexpr int kChunks = kWidth / 8;  // of 16 bytes, in a row
  bf16 at[kFragmentRows][kWidth + 8];

  // Calls visit(row, column) for this lane's chunks, so that a warp covers whole rows at a time.
  template <class Visit>
  static __device__ __forceinline__ void for_each_chunk(Visit visit) {
#pragma unroll
    for (int row = 0; row < kFragmentRows; row += kWarpSize / kChunks) {
      visit(row + lane() / kChunks, lane() % kChunks * 8);
    }
  }

  // Starts copying the first 16 of `rows`, which is not empty. Zeros make up for any missing.
  __device__ __forceinline__ void fetch(Matrix source, Range rows) {
    for_each_chunk([&](int row, int column) {
      const int index = rows.start + row;
      copy_async(&at[row][column], source.from_column(column).row(min(index, rows.end - 1)),
                 index < rows.end);
    });
  }
};

// A warp's 16 rows as the left operand of a product.
template <int kWidth>
struct HeldRows {
  uint32_t words[kWidth / 16][4];

  __device__ __forceinline__ explicit HeldRows(const SharedRows<kWidth>& rows) {
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      load_matrices(words[k], &rows.at[lane() % 16][16 * k + lane() / 16 * 8]);
    }
  }

  // scores = these rows · otherᵀ
  __device__ __forceinline__ void dot(const SharedRows<kWidth>& other, Scores& scores) const {
    for_each_score([&](int n, int i) { scores[n][i] = 0; });
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      uint32_t b[4];
      load_matrices(b, &other.at[lane() % 8 + lane() / 16 * 8][16 * k + lane() / 8 % 2 * 8]);
      mma(scores[0], words[k], b[0], b[1]);
      mma(scores[1], words[k], b[2], b[3]);
    }
  }
};

// A warp's 16 rows of a result, laid out like Scores.
template <int kWidth>
struct Sums {
  float values[kWidth / 8][4] = {};

  // += weights · other
  __device__ __forceinline__ void add(const Scores& weights, const SharedRows<kWidth>& other) {
    const uint32_t a[4] = {
        pack_bf16(weights[0][0], weights[0][1]), pack_bf16(weights[0][2], weights[0][3]),
        pack_bf16(weights[1][0], weights[1][1]), pack_bf16(weights[1][2], weights[1][3])};
#pragma unroll
    for (int n = 0; n < kWidth / 8; n += 2) {
      uint32_t b[4];
      load_matrices_transposed(b, &other.at[lane() % 16][8 * n + lane() / 16 * 8]);
      mma(values[n], a, b[0], b[1]);
      mma(values[n + 1], a, b[2], b[3]);
    }
  }

  __device__ __forceinline__ void scale(int half, float factor) {
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n) {
      values[n][2 * half] *= factor;
      values[n][2 * half + 1] *= factor;
    }
  }

  // Writes the first 16 of `rows`, times `factor`. Passing through `buffer` makes the stores wide.
  __device__ __forceinline__ void store(Matrix target, Range rows, float factor,
                                        SharedRows<kWidth>& buffer) const {
    __syncwarp();  // the buffer's earlier readers
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        *reinterpret_cast<uint32_t*>(&buffer.at[row_in_fragment(half)][column_in_fragment(n, 0)]) =
            pack_bf16(values[n][2 * half] * factor, values[n][2 * half + 1] * factor);
      }
    }
    __syncwarp();
    buffer.for_each_chunk([&](int row, int column) {
      if (rows.start + row >= rows.end) return;
      *target.from_column(column).row(rows.start + row) =
          *reinterpret_cast<const uint4*>(&buffer.at[row][column]);
    });
  }
};

// This block's place in the problem. Heads vary fastest, so that neighbours read the same rows.
struct Block {
  int direction, head, index;
  Tile tile;
  const Range* ranges;

  __device__ __forceinline__ Block(const Problem& problem, TileList Direction::* side) {
    const int first_count = (problem.directions[0].*side).count;
    head = blockIdx.x % problem.heads;
    index = blockIdx.x / problem.heads;
    direction = index >= first_count;
    if (direction) index -= first_count;
    const TileList& list = problem.directions[direction].*side;
    tile = list.tiles[index];
    ranges = list.ranges;
  }

  __device__ __forceinline__ bool empty() const { return tile.rows.start == tile.rows.end; }

  template <int kWidth>
  __device__ __forceinline__ void clear_filler(Matrix target) const {
    const int first = warp() * kFragmentRows;
    const uint32_t bits = (first < 32 ? tile.filler[0] : tile.filler[1]) >> first % 32 & 0xffff;
    if (!bits) return;
    SharedRows<kWidth>::for_each_chunk([&](int row, int column) {
      if (!(bits >> row & 1)) return;
      *target.from_column(column).row(index * kTileRows + first + row) = uint4{};
    });
  }
};

// The first 16 of `rows`, from the tile's common range or its own span. Empty past the last.
struct Fragment {
  Range rows;
  bool own;

  __device__ __forceinline__ bool empty() const { return rows.start >= rows.end; }
  __device__ __forceinline__ bool pairs_with_all() const {
    return !own && rows.start + kFragmentRows <= rows.end;
  }
  __device__ __forceinline__ int row(int n, int i) const {
    return rows.start + column_in_fragment(n, i);
  }
};

// A warp's part of the tile, and which of the other side's rows it pairs with.
struct WarpRows {
  Range rows;    // the warp has the first 16; a warp without any only helps to copy
  Range own[2];  // of this lane's two rows
  Range span;    // of the warp's own ranges

  __device__ __forceinline__ explicit WarpRows(const Block& block)
      : rows{block.tile.rows.start + warp() * kFragmentRows, block.tile.rows.end}, own{}, span{} {}

  // Apart from the constructor, so that the copies can start before these loads are awaited.
  __device__ __forceinline__ void load_ranges(const Block& block) {
    if (block.tile.own.start == block.tile.own.end) return;
    span = {INT_MAX, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has(half)) own[half] = block.ranges[row(half)];
      if (owns_any(half)) span = {min(span.start, own[half].start), max(span.end, own[half].end)};
    }
    span = {warp_min(span.start), warp_max(span.end)};
  }

  __device__ __forceinline__ bool any() const { return rows.start < rows.end; }
  __device__ __forceinline__ int row(int half) const { return rows.start + row_in_fragment(half); }
  __device__ __forceinline__ bool has(int half) const { return row(half) < rows.end; }
  __device__ __forceinline__ bool owns_any(int half) const {
    return own[half].start < own[half].end;
  }

  // The same in every lane.
  __device__ __forceinline__ bool needs(Fragment fragment) const {
    const int start = fragment.rows.start;
    return fragment.own ? start < span.end && start + kFragmentRows > span.start : any();
  }

  __device__ __forceinline__ bool pairs(Fragment fragment, int n, int i) const {
    const Range range = fragment.own ? own[i / 2] : fragment.rows;
    return static_cast<unsigned>(fragment.row(n, i) - range.start) <
           static_cast<unsigned>(range.end - range.start);
  }
};

// A sweep back may follow a sweep out, and starts with the two stages that are still in place.
enum Sweep { kOut = 1, kBack = -1 };

// The other side's rows of two matrices, double-buffered. Both stages start at once, and between
// them hold a typical sequence, so most blocks wait for device memory a single time.
template <int kWidth, bool kWithRecords = false>
class Pipeline {
 public:
  static constexpr int kFragments = kWidth > 64 ? 2 : 4;  // in a stage

  struct Stage {
    SharedRows<kWidth> rows[kFragments][2];
    QueryRecord records[kWithRecords ? kFragments * kFragmentRows : 1];
  };

  __device__ __forceinline__ Pipeline(const Tile& tile, Stage (&stages)[2], Matrix first,
                                      Matrix second, const QueryRecord* records = nullptr)
      : common_(tile.common),
        own_(tile.own),
        common_fragments_(fragments(common_)),
        stage_count_(ceil_div(common_fragments_ + fragments(own_), kFragments)),
        stages_(stages),
        source_(warp() % 2 ? second : first),
        records_(records) {
    commit_copies();
    fetch(0);
    fetch(1);
  }

  // Waits for what this warp had fetched before the pipeline started.
  __device__ __forceinline__ void wait_for_earlier_copies() const {
    wait_for_copies<2>();
    __syncwarp();
  }

  __device__ __forceinline__ Fragment fragment(int stage, int slot) const {
    const int index = stage * kFragments + slot;
    if (index < common_fragments_) {
      return {{common_.start + index * kFragmentRows, common_.end}, false};
    }
    return {{own_.start + (index - common_fragments_) * kFragmentRows, own_.end}, true};
  }

  // Calls consume(stage number, Stage) for each stage. The whole block must take part.
  template <class Consume>
  __device__ __forceinline__ void for_each_stage(Sweep sweep, Consume consume) {
    for (int stage = sweep == kOut ? 0 : stage_count_ - 1; exists(stage); stage += sweep) {
      wait_for_copies<1>();
      __syncthreads();
      consume(stage, stages_[stage & 1]);
      if (exists(stage + 2 * sweep)) __syncthreads();
      fetch(stage + 2 * sweep);
    }
  }

  // Calls consume(fragment, first matrix, second matrix, records) for each that the warp needs.
  template <class Consume>
  __device__ __forceinline__ void for_each_fragment(Sweep sweep, const WarpRows& held,
                                                    Consume consume) {
    for_each_stage(sweep, [&](int number, const Stage& stage) {
#pragma unroll 1
      for (int slot = 0; slot < kFragments; ++slot) {
        const Fragment next = fragment(number, slot);
        if (!held.needs(next)) continue;
        const auto& rows = stage.rows[slot];
        consume(next, rows[0], rows[1], stage.records + (kWithRecords ? slot * kFragmentRows : 0));
      }
    });
  }

 private:
  static __device__ __forceinline__ int fragments(Range rows) {
    return ceil_div<unsigned>(rows.end - rows.start, kFragmentRows);
  }

  __device__ __forceinline__ bool exists(int stage) const {
    return 0 <= stage && stage < stage_count_;
  }

  // Even warps copy the first matrix and odd warps the second.
  __device__ __forceinline__ void fetch(int stage) {
    Stage& target = stages_[stage & 1];
#pragma unroll
    for (int pair = 0; pair < kFragments; pair += kWarps / 2) {
      const int slot = pair + warp() / 2;
      const Fragment next = fragment(stage, slot);
      if (stage < 0 || next.empty()) break;
      target.rows[slot][warp() % 2].fetch(source_, next.rows);
      if (kWithRecords && warp() % 2 && lane() < kFragmentRows) {
        const int row = min(next.rows.start + lane(), next.rows.end - 1);
        copy_async(&target.records[slot * kFragmentRows + lane()], records_ + row, true);
      }
    }
    commit_copies();
  }

  const Range common_, own_;
  const int common_fragments_, stage_count_;
  Stage* const stages_;
  const Matrix source_;
  const QueryRecord* const records_;
};

// Calls body(width) with the head width as a compile-time constant.
template <class Body>
void with_head_width(int width, Body body) {
  if (width == 32) return body(std::integral_constant<int, 32>());
  if (width == 64) return body(std::integral_constant<int, 64>());
  if (width == 128) return body(std::integral_constant<int, 128>());
  throw std::invalid_argument("attention: the head width must be 32, 64 or 128");
}

// One block for each tile of `side` and each head.
template <class Shared>
Launch blocks_for(const Problem& problem, TileList Direction::* side, Stream stream) {
  const unsigned tiles = (problem.directions[0].*side).count + (problem.directions[1].*side).count;
  return {tiles * problem.heads, kThreads, sizeof(Shared), stream};
}

}  // namespace vlfast::attention
