#include "common/ptx.cuh"
#include "common/warp.cuh"
#include "sums/sums.cuh"

namespace vlfast {
namespace {

constexpr int kWarps = 16;
constexpr unsigned kThreads = kWarps * kWarpSize;

struct Targets {
  float* at[3];
};

// Block (b, t) takes 32 columns of target t.
__global__ void __launch_bounds__(kThreads) sum_kernel(const float* partials, int count, int width,
                                                       const __grid_constant__ Targets targets) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int column = blockIdx.x * kWarpSize + lane;
  float* shared = shared_memory<float>();  // [kWarps, kWarpSize]
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int i = warp; i < count; i += kWarps) {
      sum += partials[(i * gridDim.y + blockIdx.y) * width + column];
    }
  }
  shared[threadIdx.x] = sum;
  __syncthreads();
  if (warp || column >= width) return;
  for (int w = 1; w < kWarps; ++w) sum += shared[w * kWarpSize + lane];
  targets.at[blockIdx.y][column] += sum;
}

}  // namespace

void add_partial_sums(Address partials, int count, int width,
                      std::initializer_list<Address> addresses, Stream stream) {
  Targets targets = {};
  dim3 grid(ceil_div(width, kWarpSize), 0);
  for (const Address address : addresses) targets.at[grid.y++] = pointer<float>(address);
  launch("partial sums", sum_kernel, {grid, kThreads, sizeof(float) * kThreads, stream},
         pointer<const float>(partials), count, width, targets);
}

}  // namespace vlfast
