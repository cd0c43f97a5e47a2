// Reductions within a warp. All 32 lanes must call them together.
#pragma once

#include <cuda_runtime.h>

namespace vlfast {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// Every lane gets the result for its aligned group of kLanes lanes.
template <int kLanes = kWarpSize, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes = kWarpSize, class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce<kLanes>(value, [](T a, T b) { return a + b; });
}

template <int kLanes = kWarpSize, class T>
__device__ __forceinline__ T warp_max(T value) {
  return warp_reduce<kLanes>(value, [](T a, T b) { return max(a, b); });
}

template <int kLanes = kWarpSize, class T>
__device__ __forceinline__ T warp_min(T value) {
  return warp_reduce<kLanes>(value, [](T a, T b) { return min(a, b); });
}

}  // namespace vlfast
