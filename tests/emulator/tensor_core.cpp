// ldmatrix and mma.sync. Positions are computed from the (thread, value) strides that CUTLASS
// gives in copy_traits_sm75.hpp and mma_traits_sm80.hpp, not from the kernels' own formulas.
#include "common/ptx.cuh"

namespace vlfast {
namespace {

struct Load {
  uint32_t* words;
  const void* row;
};

// The source is 32 rows of 8 values, a row from each lane. Each lane gets 8 values.
template <int kThread0, int kThread1, int kValue0>
void load(void* const* lanes) {
  uint16_t source[32 * 8];
  for (int lane = 0; lane < 32; ++lane) {
    std::memcpy(source + 8 * lane, static_cast<Load*>(lanes[lane])->row, 16);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int word = 0; word < 4; ++word) {
      const int at = lane % 4 * kThread0 + lane / 4 * kThread1 + word * 64;
      static_cast<Load*>(lanes[lane])->words[word] = source[at] | uint32_t{source[at + kValue0]}
                                                                      << 16;
    }
  }
}

struct Product {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

void multiply(void* const* lanes) {
  const auto value = [](const uint32_t* words, int i) {
    return __uint_as_float(words[i / 2] >> i % 2 * 16 << 16);
  };
  float a[16 * 16], b[8 * 16], c[16 * 8] = {};  // (m, k), (n, k) and (m, n), first index fastest
  for (int lane = 0; lane < 32; ++lane) {
    const auto& mine = *static_cast<Product*>(lanes[lane]);
    for (int i = 0; i < 8; ++i) {
      a[lane % 4 * 32 + lane / 4 + i % 2 * 16 + i / 2 % 2 * 8 + i / 4 * 128] = value(mine.a, i);
    }
    for (int i = 0; i < 4; ++i) {
      b[lane % 4 * 16 + lane / 4 + i % 2 * 8 + i / 2 * 64] = value(mine.b, i);
    }
  }
  for (int n = 0; n < 8; ++n) {
    for (int k = 0; k < 16; ++k) {
      for (int m = 0; m < 16; ++m) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      static_cast<Product*>(lanes[lane])->c[i] +=
          c[lane % 4 * 32 + lane / 4 + i % 2 * 16 + i / 2 * 8];
    }
  }
}

}  // namespace

void load_matrices(uint32_t (&words)[4], const void* row) {
  emulator::check_shared_chunk(row);
  Load mine = {words, row};
  emulator::sync_warp(load<2, 8, 1>, &mine);
}

void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  emulator::check_shared_chunk(row);
  Load mine = {words, row};
  emulator::sync_warp(load<16, 1, 8>, &mine);
}

void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Product mine = {c, a, {b0, b1}};
  emulator::sync_warp(multiply, &mine);
}

}  // namespace vlfast
