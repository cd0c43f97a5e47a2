// Replaces csrc/common/e4m3.cuh by coming first on the include path.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace vlfast {

inline uint16_t pack_e4m3(float first, float second) {
  const auto byte = [](float value) -> int {
    if (std::isnan(value)) return 0x7f;
    const float size = std::min(std::fabs(value), 448.f);
    const int exponent = std::max(std::ilogb(size), -6);
    const auto eighths = static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
    return std::signbit(value) << 7 | (8 * (exponent + 6) + eighths);
  };
  return byte(first) | byte(second) << 8;
}

}  // namespace vlfast
