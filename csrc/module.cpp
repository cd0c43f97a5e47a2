#include "common/bindings.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "vlfast's C++ and CUDA ops. Call them through vlfast.ops, which checks arguments.";
#ifdef VLFAST_WITH_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
  for (auto bind : vlfast::Binding::all()) bind(module);
}
