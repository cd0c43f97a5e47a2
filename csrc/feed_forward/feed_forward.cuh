// GELU and its derivative inside a feed-forward layer's matrix products, on sm_90a.
//
// Matrices are contiguous and 16-byte aligned. `inner` is a multiple of 256, and `width` of 16.
#pragma once

#include "common/launch.cuh"

namespace vlfast::feed_forward {

// Whether this build has the kernels for the current device.
bool available();

// `out` [rows, inner] = GELU(x · weightᵀ + bias), all in bf16. Unless it is 0, `slopes` gets GELU's
// derivatives for `backward`: 2 bytes each, for the rows rounded up to a multiple of 128.
void forward(Address x, Address weight, Address bias, Address out, Address slopes, int64_t rows,
             int inner, int width, Stream stream);

// `forward` with `x`, `weight` and `out` in e4m3. The weights are multiplied by float32 `scale`
// [1].
void forward_e4m3(Address x, Address weight, Address scale, Address bias, Address out, int64_t rows,
                  int inner, int width, Stream stream);

// `out` [rows, inner] = (grad · weight) × slopes, where `weight` [width, inner] follows GELU. Its
// column sums are added to float32 `bias_sum`. `partials` is float32 scratch, with 4 rows of
// `inner` for each 128 rows.
void backward(Address grad, Address weight, Address slopes, Address out, Address bias_sum,
              Address partials, int64_t rows, int inner, int width, Stream stream);

}  // namespace vlfast::feed_forward
