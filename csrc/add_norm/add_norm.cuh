// Matrices are contiguous bf16 [rows, width] and vectors [width], all 16-byte aligned. The width
// is a multiple of 8, up to 1,024.
#pragma once

#include <array>
#include <tuple>

#include "common/launch.cuh"

namespace vlfast::add_norm {

// `bias` is bf16, `gain` and `shift` float32. `normalised` and `inverse_std` (float32 [rows]) are
// written for the backward pass, and are both 0 if there will be none. Unless it is 0, `e4m3` gets
// `out` in that format too.
void forward(Address x, Address bias, Address residual, Address gain, Address shift, Address out,
             Address normalised, Address inverse_std, Address e4m3, int64_t rows, int width,
             float eps, double rate, Address seed, Stream stream);

constexpr int kTables = 3;
using Lookup = std::tuple<Address, uint32_t, Address>;  // a float32 table, its rows, int32 indices

// `forward` for the sum of a row from each table.
void embed(const std::array<Lookup, kTables>& lookups, Address gain, Address shift, Address out,
           Address normalised, Address inverse_std, int64_t rows, int width, float eps,
           Stream stream);

// Parameters' gradients are added to float32 sums. Without dropout `x_grad` equals `residual_grad`,
// and may be 0. `partials` is float32 scratch [max_blocks, 3, width].
void backward(Address out_grad, Address normalised, Address inverse_std, Address gain,
              Address x_grad, Address residual_grad, Address bias_sum, Address gain_sum,
              Address shift_sum, Address partials, int max_blocks, int64_t rows, int width,
              double rate, Address seed, Stream stream);

}  // namespace vlfast::add_norm
