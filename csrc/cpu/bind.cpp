// Binds the choice of vector width and the kernels that work row by row. They share a file because
// each one that includes pybind11 takes longer to compile than all of their widths together.
#include <pybind11/stl.h>

#include <atomic>
#include <string>
#include <tuple>

#include "add_norm/cpu.h"
#include "bias_gelu/cpu.h"
#include "common/bindings.h"
#include "cpu/runtime.h"
#include "dropout/cpu.h"

namespace vlfast::cpu {
namespace {

std::vector<int> usable_lanes() {
  std::vector<int> all = {4};
#ifdef VLFAST_WITH_AVX
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return all;
  all.push_back(8);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    all.push_back(16);
  }
#endif
  return all;
}

std::atomic<int> chosen_lanes{usable_lanes().back()};

int set_lanes(int count) {
  const std::vector<int> usable = usable_lanes();
  if (std::find(usable.begin(), usable.end(), count) == usable.end()) {
    throw py::value_error("This processor has no vectors of " + std::to_string(count) + " floats.");
  }
  return chosen_lanes.exchange(count);
}

const Binding binding([](py::module_& module) {
  module.def("cpu_lanes", usable_lanes, "The vector widths, in floats, that can run here.");
  module.def("set_cpu_lanes", set_lanes, "Makes the kernels use one. Returns the one before.");
});

}  // namespace

int lanes() { return chosen_lanes; }

}  // namespace vlfast::cpu

namespace vlfast::add_norm {
namespace {

using Lookup = std::tuple<Address, int64_t, Address>;  // a float32 table, its rows, int32 indices

Norm describe(Address gain, Address shift, Address out, Address normalised, Address inverse_std,
              int64_t rows, int width, float eps) {
  return {pointer<float>(gain),
          pointer<float>(shift),
          pointer<void>(out),
          pointer<void>(normalised),
          pointer<float>(inverse_std),
          rows,
          width,
          eps};
}

std::vector<Table> checked(const std::vector<Lookup>& lookups, int64_t rows) {
  std::vector<Table> tables;
  for (const auto& [values, size, indices] : lookups) {
    tables.push_back({pointer<float>(values), pointer<int32_t>(indices)});
    for (int64_t row = 0; row < rows; ++row) {
      const int32_t index = tables.back().indices[row];
      if (0 <= index && index < size) continue;
      throw py::index_error("Index " + std::to_string(index) + " lies outside an embedding of " +
                            std::to_string(size) + " rows.");
    }
  }
  return tables;
}

void run_forward(Address x, Address bias, Address residual, Address gain, Address shift,
                 Address out, Address normalised, Address inverse_std, int64_t rows, int width,
                 float eps, double rate, Address seed, bool bf16, int threads) {
  const Addends addends = {
      pointer<void>(x), pointer<void>(bias), pointer<void>(residual), bf16, {seed, rate}};
  const Norm norm = describe(gain, shift, out, normalised, inverse_std, rows, width, eps);
  cpu::with_lanes([&](auto lanes) { forward_cpu<lanes.value>(addends, norm, threads); });
}

void run_backward(Address out_grad, Address normalised, Address inverse_std, Address gain,
                  Address x_grad, Address residual_grad, Address bias_sum, Address gain_sum,
                  Address shift_sum, int64_t rows, int width, double rate, Address seed, bool bf16,
                  int threads) {
  const Gradients io = {pointer<void>(out_grad),
                        pointer<void>(normalised),
                        pointer<float>(inverse_std),
                        pointer<float>(gain),
                        pointer<void>(x_grad),
                        pointer<void>(residual_grad),
                        pointer<float>(bias_sum),
                        pointer<float>(gain_sum),
                        pointer<float>(shift_sum),
                        rows,
                        width,
                        bf16,
                        {seed, rate}};
  cpu::with_lanes([&](auto lanes) { backward_cpu<lanes.value>(io, threads); });
}

void run_embed(const std::vector<Lookup>& lookups, Address gain, Address shift, Address out,
               Address normalised, Address inverse_std, int64_t rows, int width, float eps,
               int threads) {
  const std::vector<Table> tables = checked(lookups, rows);
  const Norm norm = describe(gain, shift, out, normalised, inverse_std, rows, width, eps);
  cpu::with_lanes([&](auto lanes) {
    embed_cpu<lanes.value>(tables.data(), static_cast<int>(tables.size()), norm, threads);
  });
}

void run_add_to_tables(const std::vector<Lookup>& lookups, Address grad, int64_t rows, int width,
                       int threads) {
  const std::vector<Table> tables = checked(lookups, rows);
  cpu::with_lanes([&](auto lanes) {
    add_to_tables<lanes.value>(tables.data(), static_cast<int>(tables.size()), pointer<float>(grad),
                               rows, width, threads);
  });
}

const Binding binding([](py::module_& module) {
  module.def("add_norm_forward_cpu", run_forward, Unlocked());
  module.def("add_norm_backward_cpu", run_backward, Unlocked());
  module.def("embed_forward_cpu", run_embed, Unlocked());
  module.def("embed_backward_cpu", run_add_to_tables, Unlocked());
});

}  // namespace
}  // namespace vlfast::add_norm

namespace vlfast::bias_gelu {
namespace {

void run_forward(Address hidden, Address bias, Address out, int64_t rows, int width, bool bf16,
                 int threads) {
  const Problem problem = {
      pointer<void>(hidden), pointer<float>(bias), pointer<void>(out), rows, width, bf16, threads};
  cpu::with_lanes([&](auto lanes) { forward<lanes.value>(problem); });
}

void run_backward(Address grad, Address bias_sum, Address hidden, Address bias, Address out,
                  int64_t rows, int width, bool bf16, int threads) {
  const Problem problem = {
      pointer<void>(hidden), pointer<float>(bias), pointer<void>(out), rows, width, bf16, threads};
  cpu::with_lanes([&](auto lanes) {
    backward<lanes.value>(problem, pointer<void>(grad), pointer<float>(bias_sum));
  });
}

const Binding binding([](py::module_& module) {
  module.def("bias_gelu_forward_cpu", run_forward, Unlocked());
  module.def("bias_gelu_backward_cpu", run_backward, Unlocked());
});

}  // namespace
}  // namespace vlfast::bias_gelu

namespace vlfast::dropout {
namespace {

void run(Address x, Address out, int64_t rows, int width, bool bf16, double rate, Address seed,
         int threads) {
  cpu::with_lanes([&](auto lanes) {
    apply<lanes.value>(pointer<void>(x), pointer<void>(out), rows, width, bf16, {seed, rate},
                       threads);
  });
}

const Binding binding([](py::module_& module) { module.def("dropout_cpu", run, Unlocked()); });

}  // namespace
}  // namespace vlfast::dropout
