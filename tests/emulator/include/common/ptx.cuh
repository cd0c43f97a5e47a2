// Replaces csrc/common/ptx.cuh by coming first on the include path.
#pragma once

#include "cuda_runtime.h"

namespace vlfast {

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

using emulator::commit_copies;
using emulator::copy_async;

template <int kPending = 0>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

void load_matrices(uint32_t (&words)[4], const void* row);
void load_matrices_transposed(uint32_t (&words)[4], const void* row);
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace vlfast
