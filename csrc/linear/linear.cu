// A linear layer's bias gradient, in the same pass over memory as GELU's derivative:
//
//   GELU'(h) = Φ(h) + h φ(h),   with Φ and φ the normal distribution and its density
//
// A block takes 256 columns, 8 to a lane, and its warps stride over the rows.
#include <algorithm>

#include "common/bf16.cuh"
#include "common/ptx.cuh"
#include "common/warp.cuh"
#include "linear/linear.cuh"
#include "sums/sums.cuh"

namespace vlfast::linear {
namespace {

constexpr int kWarps = 8;
constexpr unsigned kThreads = kWarps * kWarpSize;
constexpr int kBlockWidth = 8 * kWarpSize;
constexpr int kBlocksPerSm = 4;

__device__ __forceinline__ float gelu_slope(float h) {
  const float density = 0.3989422804f * fast_exp2(-0.7213475204f * h * h);
  return 0.5f + 0.5f * erff(0.7071067812f * h) + h * density;
}

template <bool kGelu>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    bias_kernel(const bf16* __restrict__ grad, const bf16* __restrict__ hidden,
                bf16* __restrict__ hidden_grad, float* __restrict__ partials, int64_t rows,
                int width) {
  constexpr int kRows = kGelu ? 2 : 4;  // in flight, for four loads either way
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int first = blockIdx.x * kBlockWidth, column = first + 8 * lane;
  const int64_t stride = gridDim.y * kWarps;
  float sums[8] = {};
  for (int64_t row = blockIdx.y * kWarps + warp; row < rows && column < width;
       row += kRows * stride) {
    float values[kRows][8], inputs[kRows][8];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t at = min(row + r * stride, rows - 1) * width + column;
      load8(grad + at, values[r]);
      if (kGelu) load8(hidden + at, inputs[r]);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool real = row + r * stride < rows;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (kGelu) values[r][i] *= gelu_slope(inputs[r][i]);
        sums[i] += real ? values[r][i] : 0;
      }
      if (kGelu && real) store8(hidden_grad + (row + r * stride) * width + column, values[r]);
    }
  }

  float* shared = shared_memory<float>();  // [kWarps, kBlockWidth]
#pragma unroll
  for (int i = 0; i < 8; ++i) shared[warp * kBlockWidth + 8 * lane + i] = sums[i];
  __syncthreads();
  static_assert(kThreads == kBlockWidth);
  const int own = first + threadIdx.x;
  if (own >= width) return;
  float sum = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) sum += shared[w * kBlockWidth + threadIdx.x];
  partials[blockIdx.y * width + own] = sum;
}

}  // namespace

void bias_backward(Address grad, Address hidden, Address hidden_grad, Address bias_sum,
                   Address partials, int max_parts, int64_t rows, int width, Stream stream) {
  const int across = ceil_div(width, kBlockWidth);
  const int resident = std::max(kBlocksPerSm * multiprocessors() / across, 1);
  const auto parts =
      static_cast<int>(std::min<int64_t>({ceil_div<int64_t>(rows, kWarps), resident, max_parts}));
  launch("linear backward", hidden ? &bias_kernel<true> : &bias_kernel<false>,
         {dim3(across, parts), kThreads, sizeof(float) * kWarps * kBlockWidth, stream},
         pointer<const bf16>(grad), pointer<const bf16>(hidden), pointer<bf16>(hidden_grad),
         pointer<float>(partials), rows, width);
  add_partial_sums(partials, parts, width, {bias_sum}, stream);
}

}  // namespace vlfast::linear
