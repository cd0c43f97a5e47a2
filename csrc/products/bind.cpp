#include "common/address.h"
#include "common/bindings.h"
#include "cpu/runtime.h"
#include "products/cpu.h"

namespace vlfast::products {
namespace {

void quantise_rows(Address values, Address levels, Address scales, int64_t count, int width,
                   bool bf16, int threads) {
  const Rows rows = {pointer<void>(values), count, width, bf16, threads};
  cpu::with_lanes([&](auto lanes) {
    quantise<lanes.value>(rows, pointer<uint8_t>(levels), pointer<float>(scales));
  });
}

void rescale_rows(Address sums, Address row_scales, Address column_scales, Address bias,
                  Address out, int64_t count, int width, bool bf16, int threads) {
  const Rows rows = {pointer<void>(out), count, width, bf16, threads};
  cpu::with_lanes([&](auto lanes) {
    rescale<lanes.value>(rows, pointer<float>(sums), pointer<float>(row_scales),
                         pointer<float>(column_scales), pointer<float>(bias));
  });
}

void add_bf16_rows(Address total, int64_t stride, Address values, int64_t count, int width,
                   int threads) {
  const Rows rows = {pointer<void>(values), count, width, true, threads};
  cpu::with_lanes([&](auto lanes) { add_to<lanes.value>(rows, pointer<float>(total), stride); });
}

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

const Binding binding([](py::module_& module) {
  module.def("quantise_rows", quantise_rows, Unlocked());
  module.def("rescale_rows", rescale_rows, Unlocked());
  module.def("add_bf16_rows", add_bf16_rows, Unlocked());
  module.attr("is_intel") = is_intel();
});

}  // namespace
}  // namespace vlfast::products
