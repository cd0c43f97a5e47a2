#include <pybind11/stl.h>

#include "adam/adam.cuh"
#include "common/bindings.h"

static const vlfast::Binding binding([](pybind11::module_& module) {
  module.def("adam_cuda", vlfast::adam::adam_cuda);
});
