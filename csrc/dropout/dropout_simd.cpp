#include "cpu/vectors.h"
#include "dropout/cpu.h"

namespace vlfast::dropout {

using namespace cpu;

template <int>
void apply(const void* x, void* out, int64_t rows, int width, bool bf16, const Dropout& dropout,
           int threads) {
  for_pieces(rows, row_grain(width), threads, [&](int64_t begin, int64_t end) {
    with_type(bf16, [&](auto type) {
      using T = decltype(type);
      for (int64_t row = begin; row < end; ++row) {
        const T* source = static_cast<const T*>(x) + row * width;
        T* target = static_cast<T*>(out) + row * width;
        const RowDropout drop(dropout, row);
        for_vectors(width, [&](int i, auto count) {
          store(target + i, drop(load(source + i, count), i), count);
        });
      }
    });
  });
}

template void apply<kLanes>(const void*, void*, int64_t, int, bool, const Dropout&, int);

}  // namespace vlfast::dropout
