#include "common/bindings.h"
#include "probe/probe.cuh"

static const vlfast::Binding binding([](pybind11::module_& module) {
  module.def("probe", vlfast::probe::run);
});
