// The attention kernels' arguments. One launch serves one direction or, for co-attention, two.
#pragma once

#include <cuda_runtime.h>

#include "attention/work.h"
#include "common/dropout.h"
#include "common/launch.cuh"

namespace vlfast::attention {

// Columns of a wider bf16 matrix. Every row starts on a 16-byte boundary.
struct Matrix {
  char* data;
  uint32_t stride;  // in bytes, so that finding a row takes one instruction

  __host__ __device__ Matrix from_column(int column) const { return {data + 2 * column, stride}; }
  __host__ __device__ uint4* row(uint32_t index) const {
    return reinterpret_cast<uint4*>(data + uint64_t{index} * stride);
  }
};

// One side of a Work.
struct TileList {
  const Tile* tiles;
  const Range* ranges;  // read only for a tile whose own span is not empty
  int count;
};

// What the backward pass over queries leaves for the pass over keys, as one 16-byte copy.
struct alignas(16) QueryRecord {
  float log_sum;
  float own_log_sum;  // +∞ for a query without own keys, which makes their weights 0
  float delta;        // see backward.cu
  uint32_t dropout_state;
};

struct Direction {
  TileList queries, keys;
  int query_rows;
  Matrix q, k, v;
  Matrix out;      // in the backward pass, its gradient
  float* log_sum;  // [heads, query_rows], log₂ of the softmax's denominator
  // Backward only.
  Matrix d_q, d_k, d_v;
  QueryRecord* records;  // [heads, query_rows]
};

struct Problem {
  Direction directions[2];  // an unused one has no tiles
  int heads;
  int head_width;
  float scale;  // 1 / √head_width
  Dropout dropout;
};

void forward(const Problem& problem, Stream stream);
void backward(const Problem& problem, Stream stream);

// Writes [heads, query_rows, key_rows], true where a weight is kept.
void dropout_mask(bool* mask, int direction, int heads, int query_rows, int key_rows,
                  Dropout dropout, Stream stream);

}  // namespace vlfast::attention
