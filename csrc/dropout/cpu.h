#pragma once

#include <cstdint>

#include "common/dropout.h"

namespace vlfast::dropout {

// `x` and `out` are contiguous [rows, width], both bf16 or both float32. With the same seed, this
// is its own backward pass.
template <int kLanes>
void apply(const void* x, void* out, int64_t rows, int width, bool bf16, const Dropout& dropout,
           int threads);

}  // namespace vlfast::dropout
