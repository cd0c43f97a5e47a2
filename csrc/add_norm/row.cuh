// A warp holds a row in registers, as kChunks chunks of 8 columns per lane. Lanes beyond the row's
// end reread its last chunk and discard it, which leaves the loads free of branches.
#pragma once

#include "common/bf16.cuh"
#include "common/e4m3.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"

namespace vlfast::add_norm {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kChunkWidth = 8 * kWarpSize;

inline Launch warp_a_row(int64_t rows, Stream stream) {
  return {static_cast<unsigned>(ceil_div<int64_t>(rows, kWarps)), kThreads, 0, stream};
}

// This lane's 8 columns of one chunk.
struct Chunk {
  int column;
  bool real;

  __device__ __forceinline__ Chunk(int index, int width) {
    const int wanted = index * kChunkWidth + threadIdx.x % kWarpSize * 8;
    column = min(wanted, width - 8);
    real = wanted < width;
  }
};

__device__ __forceinline__ void load8_floats(const float* source, float (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(source + i));
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

// Rounds to bf16 first, so that it is a copy of what `store8` writes.
__device__ __forceinline__ void store8_e4m3(uint8_t* target, const float (&values)[8]) {
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_bf16(pack_bf16(values[2 * i], values[2 * i + 1]));
    bytes |= uint64_t{pack_e4m3(pair.x, pair.y)} << 16 * i;
  }
  *reinterpret_cast<uint64_t*>(target) = bytes;
}

// Writes LayerNorm of the row that starts at `start`. `normalised` and `e4m3` may be null.
template <int kChunks>
__device__ __forceinline__ void store_normed(float (&total)[kChunks][8], const float* gain,
                                             const float* shift, bf16* out, bf16* normalised,
                                             float* inverse_std, int64_t row, int64_t start,
                                             int width, float eps, uint8_t* e4m3 = nullptr) {
  // The variance is taken about the mean: E[t^2] - mean^2 would cancel in a row far from zero.
  float sum = 0, squares = 0;
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const Chunk chunk(c, width);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (chunk.real) sum += total[c][i];
    }
  }
  const float mean = warp_sum(sum) / width;
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const Chunk chunk(c, width);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      total[c][i] -= mean;
      if (chunk.real) squares += total[c][i] * total[c][i];
    }
  }
  const float scale = rsqrtf(warp_sum(squares) / width + eps);

  if (normalised && threadIdx.x % kWarpSize == 0) inverse_std[row] = scale;
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const Chunk chunk(c, width);
    float gains[8], result[8];
    load8_floats(gain + chunk.column, gains);
    load8_floats(shift + chunk.column, result);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      total[c][i] *= scale;
      result[i] += total[c][i] * gains[i];
    }
    if (chunk.real) store8(out + start + chunk.column, result);
    if (chunk.real && normalised) store8(normalised + start + chunk.column, total[c]);
    if (chunk.real && e4m3) store8_e4m3(e4m3 + start + chunk.column, result);
  }
}

}  // namespace vlfast::add_norm
