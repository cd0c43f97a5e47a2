// Adam on the CPU, in one pass over memory.
#include <pybind11/stl.h>

#include <cstdint>

#include "adam/update.h"
#include "common/bindings.h"
#include "common/parallel.h"
#include "cpu/runtime.h"

namespace vlfast::adam {
namespace {

// The arguments are the addresses of `count` values each; `copy` may be 0.
void adam_cpu(uintptr_t weights_at, uintptr_t grad_at, uintptr_t mean_at, uintptr_t square_at,
              uintptr_t copy_at, int64_t count, const Coefficients& coefficients, int threads) {
  const auto body = [&](int64_t begin, int64_t end) {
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
      for (int64_t i = begin; i < end; ++i) copy[i] = cpu::bf16_bits<uint32_t>(weights[i]);
    }
  };
  cpu::for_pieces(count, 1 << 14, threads,
                  [&](int64_t begin, int64_t end) { run_vectorised(body, begin, end); });
}

const Binding binding([](py::module_& module) { module.def("adam_cpu", adam_cpu, Unlocked()); });

}  // namespace
}  // namespace vlfast::adam
