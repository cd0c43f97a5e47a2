// bf16 values in words and in 16-byte accesses. Conversions round to nearest, ties to even.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace vlfast {

using bf16 = __nv_bfloat16;

// `first` takes the low half, which has the lower address.
__device__ __forceinline__ uint32_t pack_bf16(float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | static_cast<uint32_t>(pair.y) << 16;
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

// `source` is 16-byte aligned.
__device__ __forceinline__ void load8(const bf16* source, float (&values)[8]) {
  const uint4 packed = *reinterpret_cast<const uint4*>(source);
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_bf16(words[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

// `target` is 16-byte aligned.
__device__ __forceinline__ void store8(bf16* target, const float (&values)[8]) {
  *reinterpret_cast<uint4*>(target) =
      make_uint4(pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
                 pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7]));
}

}  // namespace vlfast
