#include "common/bindings.h"
#include "linear/linear.cuh"

static const vlfast::Binding binding([](pybind11::module_& module) {
  module.def("linear_bias_backward", vlfast::linear::bias_backward);
});
