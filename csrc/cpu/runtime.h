// What the CPU kernels run on: a vector width, torch's threads and scratch memory.
//
// A file that ends in _simd.cpp is compiled once for each width. It defines its kernels as
// templates on the number of lanes, and keeps all else in an unnamed namespace. It must use no
// library container or algorithm, since the linker could give its wide copy to every caller.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/inline.h"

namespace vlfast::cpu {

// The floats in a vector: the most that the processor has, unless a test chose fewer.
int lanes();

// Calls run(std::integral_constant<int, lanes()>).
template <class Run>
void with_lanes(const Run& run) {
#ifdef VLFAST_WITH_AVX
  if (lanes() == 16) return run(std::integral_constant<int, 16>{});
  if (lanes() == 8) return run(std::integral_constant<int, 8>{});
#endif
  run(std::integral_constant<int, 4>{});
}

using Piece = void (*)(const void* body, int64_t begin, int64_t end);
void run_pieces(int64_t count, int64_t grain, int threads, Piece piece, const void* body);

// Like parallel_for, but on the threads that torch's own ops use. `body` may throw.
template <class Body>
void for_pieces(int64_t count, int64_t grain, int threads, const Body& body) {
  const Piece piece = [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  run_pieces(count, grain, threads, piece, &body);
}

// Uninitialised floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(int64_t count);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  float* const data;
};

// How many rows of this width make a piece worth handing to another thread.
VLFAST_INLINE int64_t row_grain(int width) { return 1 + (1 << 14) / (width + 1); }

// Sums over a matrix's rows, whose bits do not depend on the number of threads: each piece of
// `grain` rows adds to zeros of its own, and the pieces' sums are then added in order.
class ColumnSums {
 public:
  // Each piece has `count` sums, one every `stride` floats, which is a whole number of vectors.
  ColumnSums(int64_t rows, int width, int count);

  // The zeroed sums of the piece that starts at this row.
  float* start(int64_t row) const;
  // Adds sum number `index` to `total`, unless that is null.
  void add_to(int index, float* total) const;

  const int64_t grain, stride;

 private:
  const int64_t pieces_;
  const int width_, count_;
  const Buffer sums_;
};

// The upper half of a float's bits, rounded to nearest with ties to even. It takes one float with
// uint32_t, or vectors of both.
template <class Bits, class Real>
VLFAST_INLINE Bits bf16_bits(Real x) {
  Bits bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return x != x ? Bits{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace vlfast::cpu
