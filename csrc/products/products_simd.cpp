#include "cpu/vectors.h"
#include "products/cpu.h"

namespace vlfast::products {
namespace {

using namespace cpu;

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kLargest = 127, kSmallestPeak = 1e-30f;

// Writes the row's Hadamard transform, and returns its largest magnitude.
template <class T>
float spread(const T* row, int width, float* out) {
  const int part = width / kSpread;
  Bits peaks = {};  // magnitudes order as their bits do, with NaN the largest
  const auto step = [&](int column, auto count) {
    Floats x[kSpread];
#pragma GCC unroll 16
    for (int i = 0; i < kSpread; ++i) x[i] = 0.25f * load(row + i * part + column, count);
#pragma GCC unroll 4
    for (int distance = 1; distance < kSpread; distance *= 2) {
#pragma GCC unroll 16
      for (int i = 0; i < kSpread; ++i) {
        if (i & distance) continue;
        const Floats a = x[i], b = x[i | distance];
        x[i] = a + b, x[i | distance] = a - b;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSpread; ++i) {
      store(out + i * part + column, x[i], count);
      const Bits size = Bits(magnitude(x[i]));
      peaks = size > peaks ? size : peaks;
    }
  };
  if (part < kLanes) {
    step(0, part);
  } else {  // the last vector overlaps the one before, which is quicker than a partial one
    for (int i = 0; i < part; i += kLanes) step(i + kLanes < part ? i : part - kLanes, Whole{});
  }
  int largest = 0;
  for (int lane = 1; lane < kLanes; ++lane) largest = peaks[lane] > peaks[largest] ? lane : largest;
  return Floats(peaks)[largest];
}

// Calls piece(the values with their type, begin, end) on runs of rows.
template <class Piece>
void for_rows(const Rows& rows, const Piece& piece) {
  for_pieces(rows.count, row_grain(rows.width), rows.threads, [&](int64_t begin, int64_t end) {
    with_type(rows.bf16,
              [&](auto type) { piece(static_cast<decltype(type)*>(rows.values), begin, end); });
  });
}

}  // namespace

template <int>
void quantise(const Rows& rows, uint8_t* levels, float* scales) {
  for_rows(rows, [=, width = rows.width](auto* values, int64_t begin, int64_t end) {
    const Buffer buffer(width);
    float* const wide = buffer.data;
    for (int64_t row = begin; row < end; ++row) {
      const float peak = spread(values + row * width, width, wide);
      const float scale = (peak < kSmallestPeak ? kSmallestPeak : peak) / kLargest;
      scales[row] = scale + 0 * peak;
      const float inverse = 1 / scale;
      uint8_t* const out = levels + row * width;
      for (int i = 0; i < width; i += kLanes) {
        constexpr float kRounder = 0x1.8p23f + 128;  // leaves the level in the low bits
        const Halves level = narrow(Bits(load(wide + i) * inverse + kRounder) & 0xff);
        const Bytes bytes = __builtin_convertvector(level, Bytes);
        __builtin_memcpy(out + i, &bytes, sizeof bytes);
      }
    }
  });
}

template <int>
void rescale(const Rows& rows, const float* sums, const float* row_scales,
             const float* column_scales, const float* bias) {
  for_rows(rows, [=, width = rows.width](auto* values, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float scale = row_scales[row];
      for_vectors(width, [=](int i, auto count) {
        const Floats sum = load(sums + row * width + i, count) * scale;
        const Floats out = sum * load(column_scales + i, count) + load(bias + i, count);
        store(values + row * width + i, out, count);
      });
    }
  });
}

template <int>
void add_to(const Rows& rows, float* total, int64_t stride) {
  for_rows(rows, [=, width = rows.width](auto* values, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for_vectors(width, [=](int i, auto count) {
        float* const sum = total + row * stride + i;
        store(sum, load(sum, count) + load(values + row * width + i, count), count);
      });
    }
  });
}

template void quantise<kLanes>(const Rows&, uint8_t*, float*);
template void rescale<kLanes>(const Rows&, const float*, const float*, const float*, const float*);
template void add_to<kLanes>(const Rows&, float*, int64_t);

}  // namespace vlfast::products
