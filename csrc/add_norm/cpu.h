// Matrices are contiguous [rows, width], of any width. Those behind a void pointer, and the bias,
// are all bf16 or all float32.
#pragma once

#include <cstdint>

#include "common/dropout.h"

namespace vlfast::add_norm {

// The LayerNorm that ends a forward pass.
struct Norm {
  const float *gain, *shift;
  void* out;
  void* normalised;    // the rows before gain and shift, or null if no backward pass will follow
  float* inverse_std;  // [rows], likewise
  int64_t rows;
  int width;
  float eps;
};

struct Addends {
  const void *x, *bias, *residual;  // `x` may be the norm's `out`
  bool bf16;
  Dropout dropout;
};

struct Gradients {
  const void *out_grad, *normalised;
  const float *inverse_std, *gain;
  void* x_grad;  // null without dropout, where it equals the residual's
  void* residual_grad;
  float *bias_sum, *gain_sum, *shift_sum;  // added to, unless null
  int64_t rows;
  int width;
  bool bf16;
  Dropout dropout;
};

struct Table {
  float* values;           // or, for `add_to_tables`, the sums of their gradients
  const int32_t* indices;  // [rows], all within the table
};

template <int kLanes>
void forward_cpu(const Addends& addends, const Norm& norm, int threads);

template <int kLanes>
void backward_cpu(const Gradients& gradients, int threads);

// The norm of the sum of a row from each table, all in float32.
template <int kLanes>
void embed_cpu(const Table* tables, int count, const Norm& norm, int threads);

// Adds each row of `grad` to the row of each table that it came from.
template <int kLanes>
void add_to_tables(const Table* tables, int count, const float* grad, int64_t rows, int width,
                   int threads);

}  // namespace vlfast::add_norm
