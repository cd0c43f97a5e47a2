// Adam in one pass over memory: 16 bytes read and 18 written per value, four values a thread.
#include "adam/adam.cuh"
#include "common/bf16.cuh"

namespace vlfast::adam {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ float4& four(float* values) {
  return *reinterpret_cast<float4*>(values);
}

__global__ void __launch_bounds__(kThreads)
    adam_kernel(float* weights, float* grad, float* mean, float* square, bf16* copy, int64_t count,
                Update update, const bool* healthy) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 4;
  if (first + 4 > count) {
    for (int64_t i = first; i < count; ++i) {
      if (*healthy) {
        update(weights[i], grad[i], mean[i], square[i]);
        if (copy) copy[i] = __float2bfloat16(weights[i]);
      }
      grad[i] = 0;
    }
    return;
  }
  if (*healthy) {
    const float4 g = four(grad + first);
    float4 w = four(weights + first), m = four(mean + first), v = four(square + first);
    update(w.x, g.x, m.x, v.x);
    update(w.y, g.y, m.y, v.y);
    update(w.z, g.z, m.z, v.z);
    update(w.w, g.w, m.w, v.w);
    four(weights + first) = w;
    four(mean + first) = m;
    four(square + first) = v;
    if (copy) {
      *reinterpret_cast<uint2*>(copy + first) =
          make_uint2(pack_bf16(w.x, w.y), pack_bf16(w.z, w.w));
    }
  }
  four(grad + first) = make_float4(0, 0, 0, 0);
}

}  // namespace

void adam_cuda(Address weights, Address grad, Address mean, Address square, Address copy,
               int64_t count, const Coefficients& coefficients, Address healthy, Stream stream) {
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(count, 4 * kThreads));
  launch("adam", adam_kernel, {blocks, kThreads, 0, stream}, pointer<float>(weights),
         pointer<float>(grad), pointer<float>(mean), pointer<float>(square), pointer<bf16>(copy),
         count, Update(coefficients), pointer<const bool>(healthy));
}

}  // namespace vlfast::adam
