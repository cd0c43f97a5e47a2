// Small kernels, right and wrong, with which test_emulator.py checks the emulator itself.
#include "common/bf16.cuh"
#include "common/bindings.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/warp.cuh"

namespace vlfast {
namespace {

enum Fault { kNone, kNoWait, kNoBarrier, kMisaligned, kOverrun, kLostLane, kLostWarp };

// 64 threads each stage 8 values, then sum those that the other warp staged.
__global__ void swap_sums(const bf16* values, float* sums, int fault) {
  bf16* staged = shared_memory<bf16>();
  copy_async(staged + 8 * threadIdx.x, values + 8 * threadIdx.x, true);
  commit_copies();
  if (fault != kNoWait) wait_for_copies();
  if (fault == kLostWarp && threadIdx.x >= kWarpSize) return;
  if (fault != kNoBarrier) __syncthreads();
  if (fault == kOverrun) staged[8 * blockDim.x] = values[0];
  float mine[8], sum = 0;
  load8(staged + 8 * (threadIdx.x ^ kWarpSize) + (fault == kMisaligned), mine);
  for (float value : mine) sum += value;
  if (fault == kLostLane && threadIdx.x == 5) return;
  sums[threadIdx.x / kWarpSize] = warp_sum(sum);
  wait_for_copies();
}

const Binding binding([](py::module_& module) {
  module.def("swap_sums", [](Address values, Address sums, int fault) {
    launch("swap_sums", swap_sums, {1, 64, 64 * 16, 0}, pointer<const bf16>(values),
           pointer<float>(sums), fault);
  });
});

}  // namespace
}  // namespace vlfast
