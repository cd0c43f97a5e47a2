// Vectors of VLFAST_LANES floats, in the vector extension of GCC and clang. For _simd.cpp files.
#pragma once

#if VLFAST_LANES > 4
#include <immintrin.h>
#endif

#include <cstdint>
#include <utility>

#include "common/dropout.h"
#include "cpu/runtime.h"

namespace vlfast::cpu {
namespace {

constexpr int kLanes = VLFAST_LANES;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

using Bf16 = uint16_t;
using Whole = std::integral_constant<int, kLanes>;
using EveryLane = std::make_integer_sequence<int, kLanes>;

VLFAST_INLINE int whole_vectors(int count) { return (count + kLanes - 1) / kLanes * kLanes; }

// Calls run(T{}), where T is the type of a matrix's elements.
template <class Run>
VLFAST_INLINE void with_type(bool bf16, const Run& run) {
  bf16 ? run(Bf16{}) : run(float{});
}

// Calls step(column, count) along a row. The count is a constant but for a last, partial vector.
template <class Step>
VLFAST_INLINE void for_vectors(int width, const Step& step) {
  int column = 0;
  for (; column + kLanes <= width; column += kLanes) step(column, Whole{});
  if (column < width) step(column, width - column);
}

template <int... kLane>
VLFAST_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

// Zeroes the lanes from `count` on.
VLFAST_INLINE Floats first(Floats x, Whole) { return x; }
VLFAST_INLINE Floats first(Floats x, int count) {
  return lane_numbers(EveryLane{}) < count ? x : Floats{};
}

// On x86, GCC would convert each half of a vector by itself.
VLFAST_INLINE Bits widen(Halves x) {
#if VLFAST_LANES == 16 && defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif VLFAST_LANES == 8
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

VLFAST_INLINE Halves narrow(Bits x) {
#if VLFAST_LANES == 16 && defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
#elif VLFAST_LANES == 8
  const auto both = __m256i(x);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

// Reads `count` elements at any alignment. The other lanes are zero.
template <class Vector, class Count>
VLFAST_INLINE Vector read(const void* source, Count count) {
  Vector x = {};
  __builtin_memcpy(&x, source, count * sizeof x[0]);
  return x;
}

template <class Count = Whole>
VLFAST_INLINE Floats load(const float* source, Count count = {}) {
  return read<Floats>(source, count);
}

template <class Count = Whole>
VLFAST_INLINE Floats load(const Bf16* source, Count count = {}) {
  return Floats(widen(read<Halves>(source, count)) << 16);
}

template <class Count = Whole>
VLFAST_INLINE void store(float* target, Floats x, Count count = {}) {
  __builtin_memcpy(target, &x, count * sizeof(float));
}

template <class Count = Whole>
VLFAST_INLINE void store(Bf16* target, Floats x, Count count = {}) {
  const Halves rounded = narrow(bf16_bits<Bits>(x));
  __builtin_memcpy(target, &rounded, count * sizeof(Bf16));
}

VLFAST_INLINE Floats splat(float x) { return x - Floats{}; }
VLFAST_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }
VLFAST_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // b if either is NaN

// 2 to the power x, for x ≤ 0, within 2e-7 of itself. Far below any float32 rounding it gives zero,
// so that no product with it is denormal, which is slow.
VLFAST_INLINE Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  const Floats shifted = x + kRounder, f = x - (shifted - kRounder);
  Floats power = 0.00132647425f * f + 0.009671518f;
  power = ((power * f + 0.0555073376f) * f + 0.24022242f) * f + 0.693146978f;
  return x < -64.f ? Floats{} : (power * f + 1.f) * Floats(Bits(shifted) << 23);
}

// Of the lanes of a and then b, those that lie in even blocks of kBlock lanes, or in odd ones,
// taking a block from each in turn.
template <int kBlock, bool kOdd, int... kLane>
VLFAST_INLINE Floats blocks(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(
      a, b, (kLane + kOdd * kBlock + (kLane & kBlock ? kLanes - kBlock : 0))...);
#else
  return __builtin_shuffle(
      a, b, Ints{(kLane + kOdd * kBlock + (kLane & kBlock ? kLanes - kBlock : 0))...});
#endif
}

template <int kBlock = kLanes / 2>
VLFAST_INLINE void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kBlock) continue;
    const Floats a = rows[i], b = rows[i | kBlock];
    rows[i] = blocks<kBlock, false>(a, b, EveryLane{});
    rows[i | kBlock] = blocks<kBlock, true>(a, b, EveryLane{});
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

// A sum of vectors in two chains, so that an addition need not wait for the one before.
class Sum {
 public:
  VLFAST_INLINE void add(Floats x) {
    const Floats sum = older_ + x;
    older_ = newer_, newer_ = sum;
  }
  VLFAST_INLINE Floats by_lane() const { return older_ + newer_; }
  VLFAST_INLINE float total() const { return fold(by_lane()); }

 private:
  template <int kBlock = kLanes / 2>
  VLFAST_INLINE static float fold(Floats x) {
    x += blocks<kBlock, true>(x, x, EveryLane{});
    if constexpr (kBlock > 1) return fold<kBlock / 2>(x);
    return x[0];
  }

  Floats older_ = {}, newer_ = {};
};

// Dropout along one row of a matrix.
class RowDropout {
 public:
  VLFAST_INLINE RowDropout(const Dropout& dropout, int64_t row)
      : dropout_(dropout),
        states_(dropout.row_state(row) + Bits(lane_numbers(EveryLane{})) * Dropout::kColumnStep) {}

  VLFAST_INLINE Floats operator()(Floats x, int column) const {
    if (!dropout_.active()) return x;
    const auto kept = dropout_.passes(states_ + column * Dropout::kColumnStep);
    return x * (kept ? splat(dropout_.scale) : Floats{});
  }

 private:
  const Dropout dropout_;
  const Bits states_;
};

}  // namespace
}  // namespace vlfast::cpu
