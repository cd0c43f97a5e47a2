// How an op's bindings join the module: each bind*.cpp defines one static Binding.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <vector>

namespace vlfast {

namespace py = pybind11;

struct Binding {
  using Function = void (*)(py::module_&);

  explicit Binding(Function bind) { all().push_back(bind); }

  static std::vector<Function>& all() {
    static std::vector<Function> functions;
    return functions;
  }
};

// For a function that touches no Python object, and so can run without the GIL.
using Unlocked = py::call_guard<py::gil_scoped_release>;

// A C-contiguous numpy argument; other layouts and types are converted on the way in.
template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

// Copies a vector into a new array, of shape [size] or, given columns, [size / columns, columns].
template <class T>
Array<T> to_array(const std::vector<T>& values, py::ssize_t columns = 0) {
  const auto size = static_cast<py::ssize_t>(values.size());
  Array<T> array = columns ? Array<T>({size / columns, columns}) : Array<T>(size);
  std::copy(values.begin(), values.end(), array.mutable_data());
  return array;
}

}  // namespace vlfast
