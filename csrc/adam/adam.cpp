// Adam on the CPU, in one pass over memory.
#include <pybind11/stl.h>

#include <cstdint>
#include <cstring>

#include "adam/update.h"
#include "common/bindings.h"
#include "common/parallel.h"

namespace vlfast::adam {
namespace {

// Rounds to nearest, ties to even.
VLFAST_INLINE uint16_t to_bf16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The arguments are the addresses of `count` values each; `copy` may be 0.
void adam_cpu(uintptr_t weights_at, uintptr_t grad_at, uintptr_t mean_at, uintptr_t square_at,
              uintptr_t copy_at, int64_t count, const Coefficients& coefficients, int threads) {
  parallel_for(count, 1 << 14, threads, [&](int64_t begin, int64_t end) {
    const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
    float *weights = floats(weights_at), *grad = floats(grad_at);
    float *mean = floats(mean_at), *square = floats(square_at);
    const Update update(coefficients);
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) {
      update(weights[i], grad[i], mean[i], square[i]);
      grad[i] = 0;
    }
    if (auto* copy = reinterpret_cast<uint16_t*>(copy_at)) {  // the weights are still in cache
      for (int64_t i = begin; i < end; ++i) copy[i] = to_bf16(weights[i]);
    }
  });
}

const Binding binding([](py::module_& module) {
  module.def("adam_cpu", adam_cpu, py::call_guard<py::gil_scoped_release>());
});

}  // namespace
}  // namespace vlfast::adam
