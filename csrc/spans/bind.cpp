// Reads many stretches of files into one buffer, without the GIL.
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <stdexcept>

#include "common/bindings.h"

namespace vlfast::spans {
namespace {

struct Span {
  int64_t descriptor, offset, size, place;  // `place` is the offset in the buffer
};

// `spans` is [n, 4]. Returns the first span that its file ends within, or -1.
py::ssize_t read_spans(const Array<int64_t>& spans, py::array_t<uint8_t, py::array::c_style> out) {
  if (spans.ndim() != 2 || spans.shape(1) != 4) throw std::invalid_argument("spans is not [n, 4]");
  const auto* all = reinterpret_cast<const Span*>(spans.data());
  const py::ssize_t count = spans.shape(0), room = out.size();
  uint8_t* buffer = out.mutable_data();
  for (py::ssize_t i = 0; i < count; ++i) {
    if (all[i].size < 0 || all[i].place < 0 || all[i].size > room - all[i].place) {
      throw std::invalid_argument("a span lies outside the buffer");
    }
  }

  int error = 0;
  {
    py::gil_scoped_release release;
    for (py::ssize_t i = 0; i < count && !error; ++i) {
      for (Span rest = all[i]; rest.size && !error;) {
        const ssize_t got = pread(rest.descriptor, buffer + rest.place, rest.size, rest.offset);
        if (got == 0) return i;
        if (got > 0) rest.offset += got, rest.place += got, rest.size -= got;
        if (got < 0 && errno != EINTR) error = errno;
      }
    }
  }
  if (!error) return -1;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

const Binding binding([](py::module_& module) {
  module.def("read_spans", read_spans, py::arg("spans"), py::arg("out").noconvert());
});

}  // namespace
}  // namespace vlfast::spans
