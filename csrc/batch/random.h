// Random choices that depend on a key alone, so on no thread, batch or split of a batch.
#pragma once

#include <cstdint>

namespace vlfast::batch {

enum class Purpose : uint64_t { kOptions, kTokens, kRegions, kCorruption };

// SplitMix64.
class Random {
 public:
  Random(uint64_t key, Purpose purpose, uint64_t index = 0)
      : state_(mix(mix(key) + (index << 2 | static_cast<uint64_t>(purpose)))) {}

  bool chance(double probability) { return (next() >> 11) * 0x1p-53 < probability; }

  // Uniform in [0, count).
  int below(int count) { return static_cast<int>((next() >> 32) * count >> 32); }

 private:
  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }

  uint64_t state_;
};

}  // namespace vlfast::batch
