// Replaces csrc/feed_forward/hopper.cuh by coming first on the include path. Blocks run one at a
// time, so a cluster has one. The functions without a body here are in hopper.cpp.
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"

#define VLFAST_HOPPER
#define __cluster_dims__(...)

namespace vlfast::hopper {

constexpr int kCluster = 1;
constexpr int kBoxBytes = 128;

struct TensorMap {
  unsigned char* matrix;
  int64_t rows, row_bytes;
  uint32_t box_rows;
};

TensorMap tensor_map(Address matrix, int64_t rows, int64_t row_bytes, uint32_t box_rows);
uint32_t shared_address(const void* shared);

void init_barrier(uint32_t barrier, int arrivals);
void arrive_expecting(uint32_t barrier, int bytes);
void arrive_in(uint32_t barrier, int rank);
void wait_for_phase(uint32_t barrier, int parity);
void give_turn(int name);
void wait_for_turn(int name);

void copy_box_in(uint32_t target, const TensorMap& map, int row, int byte, uint32_t barrier);
void store_box(const TensorMap& map, int row, int byte, uint32_t source, int lane);
void finish_stores(int pending);
void store_matrices(uint32_t row, const uint32_t (&words)[4]);
void store_two_bytes(uint32_t target, uint16_t bytes);

void start_product(float* sums, uint64_t a, uint64_t b, bool add, bool e4m3, bool transposed);
void commit_products();
void finish_products(int pending);

uint32_t pack_half(float first, float second);
float2 unpack_half(uint32_t pair);

template <class Kernel>
bool has_bounds(Kernel*, unsigned) {
  return true;
}

inline void sync_cluster() { __syncthreads(); }
inline void begin_products() {}
inline void pin(float (&)[64]) {}
inline float fast_reciprocal(float x) { return 1 / x; }

template <int>
void release_registers() {}

template <int>
void claim_registers() {}

template <int = 1>
void load_box(uint32_t target, const TensorMap& map, int row, int byte, uint32_t barrier) {
  copy_box_in(target, map, row, byte, barrier);
}

template <int kPending>
void wait_for_stores() {
  finish_stores(kPending);
}

template <int kPending>
void wait_for_products() {
  finish_products(kPending);
}

template <bool kE4m3, bool kTransposed>
void multiply(float (&c)[64], uint64_t a, uint64_t b, bool add) {
  start_product(c, a, b, add, kE4m3, kTransposed);
}

}  // namespace vlfast::hopper

template <class T>
T __ldcs(const T* address) {
  return *address;
}

template <class T>
void __stcs(T* address, T value) {
  *address = value;
}
