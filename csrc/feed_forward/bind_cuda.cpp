#include "common/bindings.h"
#include "feed_forward/feed_forward.cuh"

static const vlfast::Binding binding([](pybind11::module_& module) {
  module.def("feed_forward_available", vlfast::feed_forward::available);
  module.def("feed_forward_forward", vlfast::feed_forward::forward);
  module.def("feed_forward_forward_e4m3", vlfast::feed_forward::forward_e4m3);
  module.def("feed_forward_backward", vlfast::feed_forward::backward);
});
