// Bias, dropout, residual and LayerNorm in one pass. Along a row, with r = 1 / sqrt(var t + eps):
//
//   t = residual + dropout(x + bias),   n = (t - mean t) r,   out = n gain + shift
//   g = dout gain,                      dt = (g - mean g - n mean(g n)) r
#include <algorithm>
#include <array>

#include "add_norm/add_norm.cuh"
#include "add_norm/row.cuh"
#include "common/dropout.h"
#include "common/ptx.cuh"
#include "sums/sums.cuh"

namespace vlfast::add_norm {
namespace {

constexpr int kBackwardBlocksPerSm = 2;  // what the registers allow at the widest row

enum Sum { kBias, kGain, kShift, kSums };

__device__ __forceinline__ void drop(float (&values)[8], const Dropout& dropout, uint32_t state,
                                     int column) {
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= dropout.keeps(state, column + i) ? dropout.scale : 0.f;
}

template <int kChunks>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const bf16* __restrict__ x, const bf16* __restrict__ bias,
                   const bf16* __restrict__ residual, const float* __restrict__ gain,
                   const float* __restrict__ shift, bf16* __restrict__ out,
                   bf16* __restrict__ normalised, float* __restrict__ inverse_std,
                   uint8_t* __restrict__ e4m3, int64_t rows, int width, float eps,
                   Dropout dropout) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (row >= rows) return;
  const int64_t start = row * width;

  float total[kChunks][8], skipped[kChunks][8];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const Chunk chunk(c, width);
    float offset[8];
    load8(x + start + chunk.column, total[c]);
    load8(residual + start + chunk.column, skipped[c]);
    load8(bias + chunk.column, offset);
#pragma unroll
    for (int i = 0; i < 8; ++i) total[c][i] += offset[i];
  }
  if (dropout.active()) {
    const uint32_t state = dropout.row_state(row);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) drop(total[c], dropout, state, Chunk(c, width).column);
  }

#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
#pragma unroll
    for (int i = 0; i < 8; ++i) total[c][i] += skipped[c][i];
  }
  store_normed(total, gain, shift, out, normalised, inverse_std, row, start, width, eps, e4m3);
}

// Each warp strides over the rows and keeps its column sums in registers. The block then adds its
// warps' sums, in order, into partials[block].
template <int kChunks>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm)
    backward_kernel(const bf16* __restrict__ out_grad, const bf16* __restrict__ normalised,
                    const float* __restrict__ inverse_std, const float* __restrict__ gain,
                    bf16* __restrict__ x_grad, bf16* __restrict__ residual_grad,
                    float* __restrict__ partials, int64_t rows, int width, Dropout dropout) {
  const int warp = threadIdx.x / kWarpSize;
  float sums[kSums][kChunks][8] = {};
  for (int64_t row = blockIdx.x * kWarps + warp; row < rows; row += gridDim.x * kWarps) {
    const int64_t start = row * width;
    const float scale = inverse_std[row];
    const uint32_t state = dropout.row_state(row);
    float grad[kChunks][8], normal[kChunks][8];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      load8(out_grad + start + Chunk(c, width).column, grad[c]);
      load8(normalised + start + Chunk(c, width).column, normal[c]);
    }

    float sum = 0, dot = 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const Chunk chunk(c, width);
      float gains[8];
      load8_floats(gain + chunk.column, gains);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[kGain][c][i] += grad[c][i] * normal[c][i];
        sums[kShift][c][i] += grad[c][i];
        grad[c][i] *= gains[i];
        if (chunk.real) sum += grad[c][i], dot += grad[c][i] * normal[c][i];
      }
    }
    const float mean = warp_sum(sum) / width, slope = warp_sum(dot) / width;

#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const Chunk chunk(c, width);
#pragma unroll
      for (int i = 0; i < 8; ++i) grad[c][i] = (grad[c][i] - mean - normal[c][i] * slope) * scale;
      if (chunk.real) store8(residual_grad + start + chunk.column, grad[c]);
      if (x_grad) {
        drop(grad[c], dropout, state, chunk.column);
        if (chunk.real) store8(x_grad + start + chunk.column, grad[c]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[kBias][c][i] += grad[c][i];
    }
  }

  const int size = kSums * width;
  float* shared = shared_memory<float>();  // [kWarps, kSums, width]
#pragma unroll
  for (int s = 0; s < kSums; ++s) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const Chunk chunk(c, width);
      if (!chunk.real) continue;
      const float (&v)[8] = sums[s][c];
      auto* target = reinterpret_cast<float4*>(shared + warp * size + s * width + chunk.column);
      target[0] = make_float4(v[0], v[1], v[2], v[3]);
      target[1] = make_float4(v[4], v[5], v[6], v[7]);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += kThreads) {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += shared[w * size + i];
    partials[blockIdx.x * size + i] = sum;
  }
}

}  // namespace

void forward(Address x, Address bias, Address residual, Address gain, Address shift, Address out,
             Address normalised, Address inverse_std, Address e4m3, int64_t rows, int width,
             float eps, double rate, Address seed, Stream stream) {
  const std::array<decltype(&forward_kernel<1>), 4> kernels = {
      &forward_kernel<1>, &forward_kernel<2>, &forward_kernel<3>, &forward_kernel<4>};
  const auto kernel = kernels.at(ceil_div(width, kChunkWidth) - 1);
  launch("add_norm", kernel, warp_a_row(rows, stream), pointer<const bf16>(x),
         pointer<const bf16>(bias), pointer<const bf16>(residual), pointer<const float>(gain),
         pointer<const float>(shift), pointer<bf16>(out), pointer<bf16>(normalised),
         pointer<float>(inverse_std), pointer<uint8_t>(e4m3), rows, width, eps,
         Dropout(seed, rate));
}

void backward(Address out_grad, Address normalised, Address inverse_std, Address gain,
              Address x_grad, Address residual_grad, Address bias_sum, Address gain_sum,
              Address shift_sum, Address partials, int max_blocks, int64_t rows, int width,
              double rate, Address seed, Stream stream) {
  const std::array<decltype(&backward_kernel<1>), 4> kernels = {
      &backward_kernel<1>, &backward_kernel<2>, &backward_kernel<3>, &backward_kernel<4>};
  const auto kernel = kernels.at(ceil_div(width, kChunkWidth) - 1);
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(
      {ceil_div<int64_t>(rows, kWarps), kBackwardBlocksPerSm * multiprocessors(), max_blocks}));
  const std::size_t shared_bytes = sizeof(float) * kWarps * kSums * width;
  launch("add_norm backward", kernel, {blocks, kThreads, shared_bytes, stream},
         pointer<const bf16>(out_grad), pointer<const bf16>(normalised),
         pointer<const float>(inverse_std), pointer<const float>(gain), pointer<bf16>(x_grad),
         pointer<bf16>(residual_grad), pointer<float>(partials), rows, width, Dropout(seed, rate));
  add_partial_sums(partials, blocks, width, {bias_sum, gain_sum, shift_sum}, stream);
}

}  // namespace vlfast::add_norm
