#include <pybind11/stl.h>

#include "add_norm/add_norm.cuh"
#include "common/bindings.h"

static const vlfast::Binding binding([](pybind11::module_& module) {
  module.def("add_norm_forward", vlfast::add_norm::forward);
  module.def("add_norm_backward", vlfast::add_norm::backward);
  module.def("embed_forward", vlfast::add_norm::embed);
});
