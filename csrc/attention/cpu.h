// The arguments of attention on a CPU. One call serves one direction or, for co-attention, two.
#pragma once

#include <cstdint>

#include "attention/work.h"
#include "common/dropout.h"

namespace vlfast::attention::host {

// Columns of a wider matrix.
struct Matrix {
  char* data;
  int64_t stride;  // in bytes
};

struct Direction {
  const Range* own;  // each query's own keys; read only in a run that has some
  Matrix q, k, v;
  Matrix out;            // in the backward pass, its gradient
  Matrix d_q, d_k, d_v;  // backward only
};

// A run of the plan. No other run touches its queries or its keys.
struct Task {
  int direction;
  Range queries, common;
  Range own;  // the span of its queries' own keys
};

struct Problem {
  Direction directions[2];
  const Task* tasks;
  int task_count;
  int heads, head_width;
  bool bf16;  // or else float32
  Dropout dropout;
  int threads;
};

// Neither pass writes the rows that lie outside the tasks.
template <int kLanes>
void run(const Problem& problem, bool backward);

}  // namespace vlfast::attention::host
