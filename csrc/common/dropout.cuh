// Dropout as a pure function of (seed, row, column). No mask is stored, and the backward pass
// finds the same one whichever way it tiles or transposes the matrix.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "common/launch.cuh"

namespace vlfast {

// A kernel argument. The seed stays in device memory, where a replayed graph can change it.
struct Dropout {
  const uint64_t* seed;  // not read at rate 0
  uint32_t threshold;    // rate · 2³²
  float scale;           // for the values kept

  // `rate` lies in [0, 1).
  Dropout(Address seed_address, double rate)
      : seed(pointer<const uint64_t>(seed_address)),
        threshold(static_cast<uint32_t>(rate * 0x1p32)),
        scale(static_cast<float>(1 / (1 - rate))) {}

  __host__ __device__ bool active() const { return threshold != 0; }

  // The state from which a row's decisions follow: output `row` of SplitMix64.
  __device__ __forceinline__ uint32_t row_state(uint64_t row) const {
    uint64_t x = (active() ? *seed : 0) + (row + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return static_cast<uint32_t>(x >> 32);
  }

  // A Weyl sequence through MurmurHash3's finaliser, less a last step that only mixes low bits.
  __device__ __forceinline__ bool keeps(uint32_t state, uint32_t column) const {
    uint32_t x = state + column * 0x9e3779b9u;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x >= threshold;
  }
};

}  // namespace vlfast
