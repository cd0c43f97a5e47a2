// VLFAST_INLINE marks a function for inner loops, on the host or in a kernel. On the host it must
// be inlined, since only the loop's own body is compiled for wider vectors (see parallel.h).
#pragma once

#ifdef __CUDACC__
#define VLFAST_INLINE __host__ __device__ __forceinline__
#else
#define VLFAST_INLINE inline __attribute__((always_inline))
#endif
