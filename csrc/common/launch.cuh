// Launching kernels. Python passes addresses and streams as integers.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/address.h"

namespace vlfast {

using Stream = std::uintptr_t;

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
  }
}

inline int multiprocessors() {
  int device, count;
  check(cudaGetDevice(&device), "finding the GPU");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "finding the GPU");
  return count;
}

struct Launch {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes;  // what shared_memory() holds
  Stream stream;
};

// Queues a kernel, or throws. An empty grid is no work, where CUDA would call it an error.
template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Launch& shape,
            Arguments... arguments) {
  if (!shape.grid.x || !shape.grid.y || !shape.grid.z) return;
  if (shape.shared_bytes > 48 * 1024) {
    const auto bytes = static_cast<int>(shape.shared_bytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), name);
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(shape.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace vlfast
