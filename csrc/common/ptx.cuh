// All that is not standard C++: shared memory and inline PTX, for sm_80 and later. Keeping it
// here lets a host compiler read every other file, given a replacement for this one.
//
// In the fragment layouts, g = lane / 4 and t = lane % 4, and a word holds two adjacent bf16.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace vlfast {

// The block's Launch::shared_bytes. Use it in place of __shared__ variables.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// 2ˣ within 2 ulp; 0 for −∞.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Starts copying 16 aligned bytes from global to shared memory or, unless `real`, zeros.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(real ? 16 : 0)
               : "memory");
}

// Makes a group, which may be empty, of this thread's copies since the last call.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's newest kPending groups. Others see them after a barrier.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8×8 matrices. Lane 8i + r gives the address of row r of matrix i, and word i gets
// that matrix's [g, 2t] and [g, 2t + 1].
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Likewise, but word i gets [2t, g] and [2t + 1, g].
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// c[16, 8] += a[16, 16] · b[16, 8], in bf16 with float32 sums.
//   a: words from [g, 2t], [g + 8, 2t], [g, 2t + 8], [g + 8, 2t + 8], along the row
//   b: words from [2t, g], [2t + 8, g], down the column
//   c: [g, 2t], [g, 2t + 1], [g + 8, 2t], [g + 8, 2t + 1]
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace vlfast
