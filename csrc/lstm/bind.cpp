#include "common/address.h"
#include "common/bindings.h"
#include "cpu/runtime.h"
#include "lstm/cpu.h"

namespace vlfast::lstm {
namespace {

void cell(const Step& step, Address recurrent, Address table, Address index) {
  cpu::with_lanes([&](auto lanes) {
    forward<lanes.value>(step, pointer<void>(recurrent), pointer<void>(table),
                         pointer<int64_t>(index));
  });
}

void cell_backward(const Step& step, int64_t handed, Address recurrent, Address cell_grads,
                   Address gate_grads) {
  cpu::with_lanes([&](auto lanes) {
    backward<lanes.value>(step, handed, pointer<void>(recurrent), pointer<float>(cell_grads),
                          pointer<void>(gate_grads));
  });
}

Step make_step(Address gates, Address cells_before, Address cells, Address states, int64_t rows,
               int64_t carried, int hidden, bool bf16, int threads) {
  return {pointer<void>(gates),
          pointer<float>(cells_before),
          pointer<float>(cells),
          pointer<void>(states),
          rows,
          carried,
          hidden,
          bf16,
          threads};
}

const Binding binding([](py::module_& module) {
  py::class_<Step>(module, "LstmStep", py::module_local()).def(py::init(&make_step));
  module.def("lstm_cell", cell, Unlocked());
  module.def("lstm_cell_backward", cell_backward, Unlocked());
});

}  // namespace
}  // namespace vlfast::lstm
