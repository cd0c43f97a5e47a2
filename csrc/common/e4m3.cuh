// FP8 with 4 bits of exponent and 3 of mantissa.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

namespace vlfast {

// Rounds to nearest, and to ±448 from beyond. `first` takes the low byte.
__device__ __forceinline__ uint16_t pack_e4m3(float first, float second) {
  return __nv_cvt_float2_to_fp8x2(make_float2(first, second), __NV_SATFINITE, __NV_E4M3);
}

}  // namespace vlfast
