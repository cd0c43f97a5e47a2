// The part of CUDA C++ that vlfast's kernels use, for a host compiler. `__shared__` is left out on
// purpose: memory from shared_memory() can be poisoned and bounded.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <type_traits>

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

#define VECTOR_TYPES(name, T)                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)
VECTOR_TYPES(float, float)
#undef VECTOR_TYPES

// Arithmetic

template <class T>
T min(T a, T b) {
  return b < a || a != a ? b : a;  // a NaN loses, as in fminf
}
template <class T>
T max(T a, T b) {
  return b > a || a != a ? b : a;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }

// Memory. One thread runs at a time, so every access is atomic.

template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T atomicAdd(T* address, std::common_type_t<T> value) {
  const T before = *address;
  *address += value;
  return before;
}

// Barriers and shuffles

namespace emulator {

inline void require_all_lanes(unsigned mask) {
  if (mask != 0xffffffffu) fail("only whole warps are emulated");
}

template <class T>
T shuffle(unsigned mask, T value, int source) {
  struct Operands {
    T value, result;
    int source;
  } mine = {value, value, source};
  require_all_lanes(mask);
  sync_warp(
      [](void* const* lanes) {
        for (int i = 0; i < 32; ++i) {
          auto* to = static_cast<Operands*>(lanes[i]);
          to->result = static_cast<Operands*>(lanes[to->source])->value;
        }
      },
      &mine);
  return mine.result;
}

}  // namespace emulator

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() {
  emulator::sync_warp([](void* const*) {}, nullptr);
}
template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  return emulator::shuffle(mask, value, source & 31);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return emulator::shuffle(mask, value, (emulator::lane() ^ distance) & 31);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  unsigned votes = vote != 0;
  emulator::require_all_lanes(mask);
  emulator::sync_warp(
      [](void* const* lanes) {
        unsigned all = 0;
        for (int i = 0; i < 32; ++i) all |= *static_cast<unsigned*>(lanes[i]) << i;
        for (int i = 0; i < 32; ++i) *static_cast<unsigned*>(lanes[i]) = all;
      },
      &votes);
  return votes;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }

// Launches, within the limits of the smallest supported card (sm_86)

#ifndef SHARED_KIB
#define SHARED_KIB 99
#endif

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {
inline std::map<void*, std::size_t> shared_limits;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

// So few that a small test already loops in a grid sized to the card.
inline cudaError_t cudaDeviceGetAttribute(int* count, cudaDeviceAttr, int) {
  return *count = 10, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  if (bytes > SHARED_KIB * 1024) return cudaErrorInvalidValue;
  emulator::shared_limits[reinterpret_cast<void*>(kernel)] = bytes;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  const auto limit = emulator::shared_limits.emplace(reinterpret_cast<void*>(kernel), 48 * 1024);
  const unsigned threads = block.x * block.y * block.z;
  if (config->dynamicSmemBytes > limit.first->second || threads < 1 || threads > 1024 ||
      grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    return cudaErrorInvalidValue;
  }
  emulator::run(grid, block, config->dynamicSmemBytes, [&] { kernel(arguments...); });
  return cudaSuccess;
}
