// A page's checksum: the low 32 bits of its 64-bit XXH3. That needs no special instruction, and its
// loop is vectorised on any processor. The page's fixed length leaves only the algorithm's main
// case.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/parallel.h"

namespace vlfast::spans {

// The operating system's usual page, so that checking reads nothing more from the disk.
constexpr int64_t kPage = 4096;

namespace xxh3 {

constexpr int kLanes = 8, kStripe = 8 * kLanes, kStripes = 16, kBlock = kStripes * kStripe;
constexpr uint64_t kPrime32 = 0x9e3779b1, kPrime64 = 0x9e3779b185ebca87;
// The default secret, and the offsets in it of the keys that do not belong to a stripe's number.
constexpr uint64_t kSecret[] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
constexpr int kScrambleKey = 128, kLastKey = 121, kMergeKey = 11;

inline uint64_t word(const void* bytes, int offset) {
  uint64_t value;
  std::memcpy(&value, static_cast<const uint8_t*>(bytes) + offset, sizeof value);
  return value;
}

inline uint64_t hash(const uint8_t* page) {
  uint64_t lanes[kLanes] = {0xc2b2ae3d,         kPrime64,   0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                            0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, kPrime32};
  for (int start = 0; start < kPage; start += kBlock) {
    const bool last = start + kBlock == kPage;
    uint64_t sums[kLanes] = {}, products[kLanes] = {};
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      const int key = last && stripe == kStripes - 1 ? kLastKey : 8 * stripe;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) {
        const uint64_t value = word(page, start + stripe * kStripe + 8 * i);
        const uint64_t keyed = value ^ word(kSecret, key + 8 * i);
        sums[i] += value;
        products[i] += (keyed & 0xffffffff) * (keyed >> 32);
      }
    }
    for (int i = 0; i < kLanes; ++i) {
      const uint64_t lane = lanes[i] + products[i] + sums[i ^ 1];
      lanes[i] = last ? lane : (lane ^ lane >> 47 ^ word(kSecret, kScrambleKey + 8 * i)) * kPrime32;
    }
  }
  uint64_t merged = kPage * kPrime64;
  for (int i = 0; i < kLanes; i += 2) {
    const auto product = __uint128_t(lanes[i] ^ word(kSecret, kMergeKey + 8 * i)) *
                         (lanes[i + 1] ^ word(kSecret, kMergeKey + 8 * i + 8));
    merged += uint64_t(product) ^ uint64_t(product >> 64);
  }
  merged = (merged ^ merged >> 37) * 0x165667919e3779f9;
  return merged ^ merged >> 32;
}

}  // namespace xxh3

inline uint32_t page_checksum(const uint8_t* page) {
  uint32_t checksum;
  run_vectorised([&](int64_t, int64_t) { checksum = uint32_t(xxh3::hash(page)); }, 0, 1);
  return checksum;
}

}  // namespace vlfast::spans
