#pragma once

#include "adam/update.h"
#include "common/launch.cuh"

namespace vlfast::adam {

// Four float32 buffers and an optional bf16 one, of `count` values and 16-byte aligned, and a bool.
void adam_cuda(Address weights, Address grad, Address mean, Address square, Address copy,
               int64_t count, const Coefficients& coefficients, Address healthy, Stream stream);

}  // namespace vlfast::adam
