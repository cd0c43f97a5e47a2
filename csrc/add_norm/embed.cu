// Three table lookups, their sum and LayerNorm in one pass. The backward pass is add_norm's.
#include "add_norm/add_norm.cuh"
#include "add_norm/row.cuh"

namespace vlfast::add_norm {
namespace {

struct Tables {
  const float* values[kTables];
  const int32_t* indices[kTables];
  uint32_t sizes[kTables];
};

template <int kChunks>
__global__ void __launch_bounds__(kThreads)
    embed_kernel(Tables tables, const float* __restrict__ gain, const float* __restrict__ shift,
                 bf16* __restrict__ out, bf16* __restrict__ normalised,
                 float* __restrict__ inverse_std, int64_t rows, int width, float eps) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (row >= rows) return;

  float total[kChunks][8] = {};
#pragma unroll
  for (int t = 0; t < kTables; ++t) {
    const auto index = static_cast<uint32_t>(tables.indices[t][row]);
    const bool inside = index < tables.sizes[t];
    const float* source = tables.values[t] + int64_t{inside ? index : 0} * width;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      float values[8];
      load8_floats(source + Chunk(c, width).column, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) total[c][i] += inside ? values[i] : NAN;
    }
  }
  store_normed(total, gain, shift, out, normalised, inverse_std, row, row * width, width, eps);
}

}  // namespace

void embed(const std::array<Lookup, kTables>& lookups, Address gain, Address shift, Address out,
           Address normalised, Address inverse_std, int64_t rows, int width, float eps,
           Stream stream) {
  Tables tables;
  for (int t = 0; t < kTables; ++t) {
    const auto [values, size, indices] = lookups[t];
    tables.values[t] = pointer<const float>(values);
    tables.indices[t] = pointer<const int32_t>(indices);
    tables.sizes[t] = size;
  }
  const std::array<decltype(&embed_kernel<1>), 4> kernels = {&embed_kernel<1>, &embed_kernel<2>,
                                                             &embed_kernel<3>, &embed_kernel<4>};
  launch("embed", kernels.at(ceil_div(width, kChunkWidth) - 1), warp_a_row(rows, stream), tables,
         pointer<const float>(gain), pointer<const float>(shift), pointer<bf16>(out),
         pointer<bf16>(normalised), pointer<float>(inverse_std), rows, width, eps);
}

}  // namespace vlfast::add_norm
