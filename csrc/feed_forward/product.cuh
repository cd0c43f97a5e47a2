// A matrix product whose sums go to an epilogue, on sm_90a.
//
// A block stays on its multiprocessor and takes tiles of 128 × 128 in turn. One thread loads their
// operands through a ring of stages. Two warpgroups alternate between tiles, so that one runs its
// epilogue while the other has the tensor cores. The blocks of a cluster take neighbouring tiles,
// and each loads a part of their common rows for all.
#pragma once

#include <algorithm>

#include "common/ptx.cuh"
#include "common/warp.cuh"
#include "feed_forward/hopper.cuh"

namespace vlfast::feed_forward {

using namespace hopper;

constexpr int kTile = 128;
constexpr int kStages = 6;
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr unsigned kThreads = 3 * kGroupThreads;

constexpr int kOperandBytes = kTile * kBoxBytes;
constexpr int kStageBytes = 2 * kOperandBytes;
constexpr int kOutRows = 16;  // of a box of results, which one warp writes
constexpr int kOutBytes = kOutRows * kBoxBytes;
constexpr int kOutBoxes = 2;      // a warp fills one while the other leaves
constexpr int kAlignment = 1024;  // of a box
constexpr int kOutOffset = kStages * kStageBytes;
constexpr int kBarrierOffset = kOutOffset + 2 * kGroupWarps * kOutBoxes * kOutBytes;
constexpr std::size_t kSharedBytes = kBarrierOffset + 16 * kStages + kAlignment;

struct Product {
  TensorMap left, right, out;
  int steps;   // boxes along the dimension that is summed
  int across;  // tiles in a row of the result; a multiple of kCluster
  int tiles;
};

// One thread's place in a tile. Its sums are [2][64]: for the rows from 0, and from 64.
struct Place {
  int tile, row, column;  // the tile's number, and its corner
  int warp, lane;         // within the warpgroup
  uint32_t boxes;         // the warp's, for results

  __device__ __forceinline__ int first_row(int half) const {
    return row + 64 * half + kOutRows * warp;
  }
};

#ifdef VLFAST_HOPPER

// An operand of wgmma that starts at `address`, within boxes that are `box_stride` bytes apart.
__device__ __forceinline__ uint64_t operand(uint32_t address, uint32_t box_stride = 16) {
  constexpr uint64_t kEightRows = 8 * kBoxBytes, kSwizzled = 1;
  return (address & 0x3ffff) >> 4 | uint64_t{box_stride >> 4} << 16 | kEightRows >> 4 << 32 |
         kSwizzled << 62;
}

struct Ring {
  uint32_t base;
  int stage = 0, parity = 0;

  __device__ __forceinline__ uint32_t left() const { return base + stage * kStageBytes; }
  __device__ __forceinline__ uint32_t right() const { return left() + kOperandBytes; }
  __device__ __forceinline__ uint32_t full() const { return base + kBarrierOffset + 16 * stage; }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  __device__ __forceinline__ void skip(int steps) {
    parity ^= (stage + steps) / kStages & 1;
    stage = (stage + steps) % kStages;
  }
};

template <bool kTransposed>
__device__ __forceinline__ void load_tiles(const Product& product, Ring ring) {
  constexpr int kShare = kTile / kCluster;
  const int first = blockIdx.x % kCluster * kShare;
  for (int tile = blockIdx.x; tile < product.tiles; tile += gridDim.x) {
    const int row = tile / product.across * kTile, column = tile % product.across * kTile;
    for (int step = 0; step < product.steps; ++step, ring.advance()) {
      wait_for_phase(ring.empty(), ring.parity ^ 1);
      arrive_expecting(ring.full(), kStageBytes);
      load_box<kCluster>(ring.left() + first * kBoxBytes, product.left, row + first,
                         step * kBoxBytes, ring.full());
      if constexpr (kTransposed) {
        load_box(ring.right(), product.right, 64 * step, 2 * column, ring.full());
        load_box(ring.right() + kOperandBytes / 2, product.right, 64 * step, 2 * column + kBoxBytes,
                 ring.full());
      } else {
        load_box(ring.right(), product.right, column, step * kBoxBytes, ring.full());
      }
    }
  }
}

template <class Epilogue>
__device__ __forceinline__ void multiply_tiles(const Product& product, const Epilogue& epilogue,
                                               Ring ring, int group, int warp) {
  constexpr bool kE4m3 = Epilogue::kE4m3, kTransposed = Epilogue::kTransposed;
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t boxes =
      ring.base + kOutOffset + (group * kGroupWarps + warp) * kOutBoxes * kOutBytes;
  const auto release = [lane](uint32_t empty) {
    if (lane < kCluster) arrive_in(empty, lane);
  };
  float sums[2][64] = {};
  ring.skip(group * product.steps);
  for (int tile = blockIdx.x + group * gridDim.x; tile < product.tiles; tile += 2 * gridDim.x) {
    const int row = tile / product.across * kTile, column = tile % product.across * kTile;
    const Place place = {tile, row, column, warp, lane, boxes};
    const auto fetched = epilogue.fetch(place);  // arrives while the product runs

    if (tile != blockIdx.x) wait_for_turn(1 + group);
    uint32_t used = 0;
    pin(sums[0]), pin(sums[1]);
    for (int step = 0; step < product.steps; ++step, ring.advance()) {
      wait_for_phase(ring.full(), ring.parity);
      begin_products();
#pragma unroll
      for (int part = 0; part < kBoxBytes / 32; ++part) {
        const uint64_t right =
            kTransposed ? operand(ring.right() + part * 16 * kBoxBytes, kOperandBytes / 2)
                        : operand(ring.right() + part * 32);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint64_t left = operand(ring.left() + half * 64 * kBoxBytes + part * 32);
          multiply<kE4m3, kTransposed>(sums[half], left, right, step || part);
        }
      }
      commit_products();
      wait_for_products<1>();
      if (step) release(used);
      used = ring.empty();
    }
    if (tile + gridDim.x < product.tiles) give_turn(2 - group);
    wait_for_products<0>();
    pin(sums[0]), pin(sums[1]);
    release(used);
    ring.skip(product.steps);

    epilogue.finish(sums, fetched, place, product.out);
  }
  wait_for_stores<0>();
}

template <class Epilogue>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Product product, const Epilogue epilogue) {
  const uint32_t base =
      (shared_address(shared_memory<char>()) + kAlignment - 1) / kAlignment * kAlignment;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);  // known to be uniform
  if (threadIdx.x < kStages) {
    const Ring ring = {base, static_cast<int>(threadIdx.x)};
    init_barrier(ring.full(), 1);
    init_barrier(ring.empty(), kCluster * kGroupWarps);
  }
  sync_cluster();
  if (warp >= 2 * kGroupWarps) {
    release_registers<40>();
    if (threadIdx.x == 2 * kGroupThreads) load_tiles<Epilogue::kTransposed>(product, {base});
    __syncwarp();
    sync_cluster();  // a block's barriers must outlive the other blocks' arrivals
  } else {
    claim_registers<232>();
    multiply_tiles(product, epilogue, {base}, warp / kGroupWarps, warp % kGroupWarps);
    sync_cluster();
  }
}

#else

template <class Epilogue>
__global__ void product_kernel(const __grid_constant__ Product product, const Epilogue epilogue) {
  __trap();
}

#endif

// `out` [rows, columns] gets the epilogue of left [rows, depth] · rightᵀ [columns, depth] or, with
// kTransposed, of left · right [depth, columns].
template <class Epilogue>
void run_product(const char* name, Address left, Address right, Address out, int64_t rows,
                 int columns, int depth, const Epilogue& epilogue, Stream stream) {
  if (!rows) return;
  constexpr int kSize = Epilogue::kE4m3 ? 1 : 2;
  const int across = columns / kTile;
  const Product product = {tensor_map(left, rows, depth * kSize, kTile / kCluster),
                           Epilogue::kTransposed ? tensor_map(right, depth, columns * kSize, 64)
                                                 : tensor_map(right, columns, depth * kSize, kTile),
                           tensor_map(out, rows, columns * kSize, kOutRows),
                           ceil_div(depth * kSize, kBoxBytes),
                           across,
                           static_cast<int>(ceil_div<int64_t>(rows, kTile) * across)};
  const unsigned blocks = std::min(product.tiles, multiprocessors() / kCluster * kCluster);
  launch(name, &product_kernel<Epilogue>, {blocks, kThreads, kSharedBytes, stream}, product,
         epilogue);
}

}  // namespace vlfast::feed_forward
