// One step of one direction of an LSTM. Matrices have `rows` rows unless a comment says otherwise.
// Those of type void are all bf16 or all float32.
#pragma once

#include <cstdint>

namespace vlfast::lstm {

struct Step {
  void* gates;                // [4 * hidden]: write, keep, update and show
  const float* cells_before;  // [carried, hidden]; the other rows start from zero
  float* cells;               // [hidden]
  void* states;               // [hidden] of every 2 * hidden; in the backward pass, their gradient
  int64_t rows, carried;
  int hidden;
  bool bf16;
  int threads;
};

// Adds `recurrent` [carried, 4 * hidden] to the gates, and row index[row] of `table` unless that is
// null. Leaves the gates' activations in their place.
template <int kLanes>
void forward(const Step& step, const void* recurrent, const void* table, const int64_t* index);

// The first `handed` rows have a later step. `recurrent` [handed, hidden] is its gradient of their
// states, and `cell_grads` holds that of their cells, which becomes that of the cells before.
template <int kLanes>
void backward(const Step& step, int64_t handed, const void* recurrent, float* cell_grads,
              void* gate_grads);

}  // namespace vlfast::lstm
