#include "common/bindings.h"
#include "ranking/ranking.cuh"

static const vlfast::Binding binding([](pybind11::module_& module) {
  module.def("ranks_cuda", vlfast::ranking::ranks_cuda);
  module.def("ndcg_cuda", vlfast::ranking::ndcg_cuda);
  module.def("tally_cuda", vlfast::ranking::tally_cuda);
});
