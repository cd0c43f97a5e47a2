#include <pybind11/stl.h>

#include <optional>

#include "attention/work.h"
#include "common/bindings.h"

namespace vlfast::attention {
namespace {

py::tuple work(const Array<int32_t>& runs, const std::optional<Array<int32_t>>& own, int query_rows,
               int key_rows) {
  if (query_rows < 0 || key_rows < 0 || runs.ndim() != 2 || runs.shape(1) != 4 ||
      (own && (own->ndim() != 2 || own->shape(0) != query_rows || own->shape(1) != 2))) {
    throw py::value_error(
        "Attention plan: runs must have shape [runs, 4] and own [query_rows, 2], with no row "
        "count negative.");
  }
  const auto* run_data = reinterpret_cast<const Run*>(runs.data());
  const auto* own_data = own ? reinterpret_cast<const Range*>(own->data()) : nullptr;
  const auto run_count = static_cast<int>(runs.shape(0));
  Work built;
  {
    py::gil_scoped_release release;
    built = build_work(run_data, run_count, own_data, query_rows, key_rows);
  }
  return py::make_tuple(to_array(built.words), built.query_tiles, built.key_tiles);
}

const Binding binding([](py::module_& module) { module.def("attention_work", work); });

}  // namespace
}  // namespace vlfast::attention
