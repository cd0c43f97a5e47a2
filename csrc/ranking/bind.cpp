// Scores are [rounds, options]. vlfast.metrics has checked every shape and index.
#include "common/bindings.h"
#include "ranking/ranking.h"

namespace vlfast::ranking {
namespace {

template <class T>
Array<int32_t> bound_true_ranks(Array<T> scores, Array<int64_t> truth, int threads) {
  Array<int32_t> ranks(scores.shape(0));
  {
    py::gil_scoped_release unlocked;
    true_ranks(scores.data(), scores.shape(0), int(scores.shape(1)), truth.data(),
               ranks.mutable_data(), threads);
  }
  return ranks;
}

template <class T>
Array<int32_t> bound_option_ranks(Array<T> scores, int threads) {
  Array<int32_t> ranks({scores.shape(0), scores.shape(1)});
  {
    py::gil_scoped_release unlocked;
    option_ranks(scores.data(), scores.shape(0), int(scores.shape(1)), ranks.mutable_data(),
                 threads);
  }
  return ranks;
}

template <class T, class R>
Array<double> bound_ndcg(Array<T> scores, Array<int64_t> rows, Array<R> relevance, int threads) {
  Array<double> result(rows.size());
  {
    py::gil_scoped_release unlocked;
    ndcg(scores.data(), int(scores.shape(1)), rows.data(), rows.size(), relevance.data(),
         result.mutable_data(), threads);
  }
  return result;
}

// An exact match is tried before any conversion, and a conversion takes the first overload. So
// float64 comes first: nothing is ever rounded.
const Binding binding([](py::module_& module) {
  module.def("true_ranks", bound_true_ranks<double>);
  module.def("true_ranks", bound_true_ranks<float>);
  module.def("option_ranks", bound_option_ranks<double>);
  module.def("option_ranks", bound_option_ranks<float>);
  module.def("ndcg", bound_ndcg<double, double>);
  module.def("ndcg", bound_ndcg<double, float>);
  module.def("ndcg", bound_ndcg<float, double>);
  module.def("ndcg", bound_ndcg<float, float>);
});

}  // namespace
}  // namespace vlfast::ranking
