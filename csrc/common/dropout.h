// Dropout as a pure function of (seed, row, column), for the CPU and CUDA alike. No mask is stored,
// and the backward pass finds the same one whichever way it tiles or transposes the matrix.
#pragma once

#include <cstdint>

#include "common/address.h"
#include "common/inline.h"

namespace vlfast {

// A kernel argument. The seed stays in device memory, where a replayed graph can change it.
struct Dropout {
  static constexpr uint32_t kColumnStep = 0x9e3779b9u;

  const uint64_t* seed;  // not read at rate 0
  uint32_t threshold;    // rate · 2³²
  float scale;           // for the values kept

  // `rate` lies in [0, 1).
  Dropout(Address seed_address, double rate)
      : seed(pointer<const uint64_t>(seed_address)),
        threshold(static_cast<uint32_t>(rate * 0x1p32)),
        scale(static_cast<float>(1 / (1 - rate))) {}

  VLFAST_INLINE bool active() const { return threshold != 0; }

  // The state from which a row's decisions follow: output `row` of SplitMix64.
  VLFAST_INLINE uint32_t row_state(uint64_t row) const {
    uint64_t x = (active() ? *seed : 0) + (row + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return static_cast<uint32_t>(x >> 32);
  }

  // In attention, each direction, head and query is a row, and the keys are its columns.
  VLFAST_INLINE uint32_t query_state(int direction, int head, int query) const {
    return row_state(static_cast<uint64_t>(2 * head + direction) << 32 | query);
  }

  // A Weyl sequence through MurmurHash3's finaliser, less a last step that only mixes low bits.
  // `x` is a uint32_t, or on a CPU a vector of them.
  template <class Bits>
  VLFAST_INLINE auto passes(Bits x) const {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x >= threshold;
  }

  VLFAST_INLINE bool keeps(uint32_t state, uint32_t column) const {
    return passes(state + column * kColumnStep);
  }
};

}  // namespace vlfast
