// The passes around a library's matrix product. Matrices are contiguous unless a stride is given.
#pragma once

#include <cstdint>

namespace vlfast::products {

constexpr int kSpread = 16;  // as in vlfast/ops/quantised.py

struct Rows {
  void* values;
  int64_t count;
  int width;
  bool bf16;  // or float32
  int threads;
};

// Spreads each row, whose width is a multiple of kSpread, and rounds it to 128 ± 127 steps of its
// scale. A row that is not finite gets the scale NaN.
template <int kLanes>
void quantise(const Rows& rows, uint8_t* levels, float* scales);

// rows = sums · row_scales · column_scales + bias
template <int kLanes>
void rescale(const Rows& rows, const float* sums, const float* row_scales,
             const float* column_scales, const float* bias);

// total += rows
template <int kLanes>
void add_to(const Rows& rows, float* total, int64_t stride);

}  // namespace vlfast::products
