// Matrices are contiguous [rows, width], all bf16 or all float32. Vectors are float32 [width].
#pragma once

#include <cstdint>

namespace vlfast::bias_gelu {

struct Problem {
  const void* hidden;  // null in the backward pass of a layer without GELU
  const float* bias;   // null if there is none, or `hidden` includes it
  void* out;           // in the backward pass, the gradient of `hidden`
  int64_t rows;
  int width;
  bool bf16;
  int threads;
};

// out = GELU(hidden + bias). `out` may be `hidden`.
template <int kLanes>
void forward(const Problem& problem);

// Adds the column sums of the gradient before GELU to `bias_sum`, unless that is null.
template <int kLanes>
void backward(const Problem& problem, const void* grad, float* bias_sum);

}  // namespace vlfast::bias_gelu
