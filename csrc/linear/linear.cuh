#pragma once

#include "common/launch.cuh"

namespace vlfast::linear {

// Adds the column sums of `grad` to float32 `bias_sum` [width]. Given GELU's input `hidden`, it
// first takes `grad` back through GELU, into `hidden_grad`; otherwise both are 0.
//
// Matrices are contiguous bf16 [rows, width], 16-byte aligned, with a width that is a multiple of
// 8. `partials` is float32 scratch [max_parts, width].
void bias_backward(Address grad, Address hidden, Address hidden_grad, Address bias_sum,
                   Address partials, int max_parts, int64_t rows, int width, Stream stream);

}  // namespace vlfast::linear
