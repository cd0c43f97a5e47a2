// The two loops that NumPy makes slow in sharding, which imports no torch.
#include <cstdint>
#include <cstring>

#include "common/bindings.h"
#include "common/parallel.h"

namespace vlfast::sharding {
namespace {

template <class To, class From>
To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds to the nearest float16, ties to even. NaN and all that is too large become infinity.
// It has no branch, so that compilers vectorise it on any processor.
uint16_t half_bits(float value) {
  constexpr int32_t kLeastNormal = (127 - 14) << 23, kInfinity = 0x7c00;
  const auto bits = reinterpret<uint32_t>(value);
  const int32_t size = bits & 0x7fffffff;
  const int32_t normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds.
  const uint32_t small = reinterpret<uint32_t>(reinterpret<float>(size) + 0.5f) & 0x7ff;
  const int32_t is_small = (size - kLeastNormal) >> 31;
  const int32_t half = (small & is_small) | (normal & ~is_small);
  return uint16_t((bits >> 16 & 0x8000) | (half < kInfinity ? half : kInfinity));
}

void round_all(const float* __restrict from, uint16_t* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = half_bits(from[i]);
}

Array<uint16_t> to_half(Array<float> values) {
  Array<uint16_t> halves(std::vector<py::ssize_t>(values.shape(), values.shape() + values.ndim()));
  const float* from = values.data();
  uint16_t* to = halves.mutable_data();
  const py::ssize_t count = values.size();
  {
    py::gil_scoped_release unlocked;
    run_vectorised(
        [=](int64_t begin, int64_t end) { round_all(from + begin, to + begin, end - begin); }, 0,
        count);
  }
  return halves;
}

// Text i is pieces[bounds[i] : bounds[i + 1]]. Returns the chosen texts in that same form.
template <class T>
py::tuple take_texts(Array<T> pieces, Array<int32_t> bounds, Array<int32_t> chosen) {
  const py::ssize_t count = chosen.size(), texts = bounds.size() - 1, limit = pieces.size();
  const int32_t *bound = bounds.data(), *text = chosen.data();
  Array<int32_t> offsets(count + 1);
  int32_t* offset = offsets.mutable_data();
  int64_t total = offset[0] = 0;
  for (py::ssize_t i = 0; i < count; ++i) {
    if (text[i] < 0 || text[i] >= texts) throw py::index_error("no such text");
    __builtin_prefetch(bound + text[i]);
  }
  for (py::ssize_t i = 0; i < count; ++i) {
    const int32_t start = bound[text[i]], end = bound[text[i] + 1];
    if (start < 0 || end < start || end > limit) throw py::index_error("text outside the pieces");
    if ((total += end - start) > INT32_MAX) throw py::value_error("too many pieces");
    offset[i + 1] = int32_t(total);
    __builtin_prefetch(pieces.data() + start);
  }
  Array<T> taken(total);
  T* to = taken.mutable_data();
  constexpr int32_t kShort = 16;  // copying this many, whatever the length, mispredicts no branch
  for (py::ssize_t i = 0; i < count; ++i) {
    const int32_t start = bound[text[i]], length = offset[i + 1] - offset[i];
    if (length <= kShort && start <= limit - kShort && offset[i] <= total - kShort) {
      std::memcpy(to + offset[i], pieces.data() + start, kShort * sizeof(T));
    } else {
      std::copy_n(pieces.data() + start, length, to + offset[i]);
    }
  }
  return py::make_tuple(taken, offsets);
}

const Binding binding([](py::module_& module) {
  module.def("to_half", &to_half);
  module.def("take_texts", &take_texts<int32_t>);
  module.def("take_texts", &take_texts<uint16_t>);
});

}  // namespace
}  // namespace vlfast::sharding
