// A page's checksum: the low 32 bits of its XXH64 with seed 0. Any processor computes that at
// about the speed of its memory, without special instructions.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace vlfast::spans {

// The operating system's usual page, so that checking reads nothing more from the disk.
constexpr int64_t kPage = 4096;

inline uint32_t page_checksum(const uint8_t* page) {
  constexpr uint64_t kPrime1 = 0x9e3779b185ebca87, kPrime2 = 0xc2b2ae3d27d4eb4f,
                     kPrime3 = 0x165667b19e3779f9, kPrime4 = 0x85ebca77c2b2ae63;
  const auto rotate = [](uint64_t value, int bits) { return value << bits | value >> (64 - bits); };
  const auto mix = [&](uint64_t lane, uint64_t word) {
    return rotate(lane + word * kPrime2, 31) * kPrime1;
  };
  const auto word = [page](int64_t at) {
    uint64_t value;
    std::memcpy(&value, page + at, sizeof value);
    return value;
  };
  uint64_t a = kPrime1 + kPrime2, b = kPrime2, c = 0, d = -kPrime1;
  for (int64_t at = 0; at < kPage; at += 32) {
    a = mix(a, word(at)), b = mix(b, word(at + 8));
    c = mix(c, word(at + 16)), d = mix(d, word(at + 24));
  }
  uint64_t hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
  for (const uint64_t lane : {a, b, c, d}) hash = (hash ^ mix(0, lane)) * kPrime1 + kPrime4;
  hash += kPage;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return uint32_t(hash ^ hash >> 32);
}

}  // namespace vlfast::spans
