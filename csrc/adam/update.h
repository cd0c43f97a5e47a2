// One value's Adam update, for the CPU loop and the CUDA kernel alike:
//
//   m += (1 - beta1)(g - m),   v += (1 - beta2)(g^2 - v),   w = (w - size m / (sqrt(v) + eps)) keep
#pragma once

#include <math.h>

#include <array>
#include <cfloat>

#include "common/inline.h"

namespace vlfast::adam {

// As AdamStep.coefficients gives them: 1 - beta1, 1 - beta2, eps, size, keep.
using Coefficients = std::array<float, 5>;

// The moments of a row that gets no gradient, such as a rare word's, decay into subnormal numbers
// and never round to zero. Many CPUs are far slower on those.
VLFAST_INLINE float flushed(float x) { return fabsf(x) < FLT_MIN ? 0.f : x; }

class Update {
 public:
  explicit Update(const Coefficients& c)
      : mean_rate_(c[0]), square_rate_(c[1]), eps_(c[2]), size_(c[3]), keep_(c[4]) {}

  VLFAST_INLINE void operator()(float& weight, float grad, float& mean, float& square) const {
    const float m = flushed(mean + mean_rate_ * (grad - mean));
    const float v = flushed(square + square_rate_ * (grad * grad - square));
    weight = (weight - size_ * (m / (sqrtf(v) + eps_))) * keep_;
    mean = m;
    square = v;
  }

 private:
  float mean_rate_, square_rate_, eps_, size_, keep_;
};

}  // namespace vlfast::adam
