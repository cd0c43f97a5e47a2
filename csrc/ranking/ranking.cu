// Ranks and NDCG by counting, as in ranking.h. A warp takes a round, and its lanes the options.
#include "common/warp.cuh"
#include "ranking/order.h"
#include "ranking/ranking.cuh"

namespace vlfast::ranking {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

__device__ __forceinline__ int64_t warp_index() {
  return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    ranks_kernel(Address scores, int64_t rounds, int options, const int64_t* truth,
                 int32_t* ranks) {
  const int64_t round = warp_index();
  if (round >= rounds) return;
  const int lane = threadIdx.x % kWarpSize;
  const T* row = reinterpret_cast<const T*>(scores) + round * options;
  const int option = truth ? static_cast<int>(truth[round]) : 0;
  int nans = 0, before = 0;
  for (int i = lane; i < options; i += kWarpSize) {
    nans += row[i] != row[i];
    before += ahead(row[i], i, row[option], option);
  }
  const bool spoilt = __any_sync(kAllLanes, nans);
  if (truth) {
    before = warp_sum(before);
    if (lane == 0) ranks[round] = spoilt ? kNoRank : before + 1;
    return;
  }
  for (int i = lane; i < options; i += kWarpSize) {
    ranks[round * options + i] = spoilt ? kNoRank : rank_of(row, options, i);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    ndcg_kernel(Address scores, int64_t dense, int options, const int64_t* rows,
                const double* relevance, double* result) {
  const int64_t d = warp_index();
  if (d >= dense) return;
  const int lane = threadIdx.x % kWarpSize;
  const T* row = reinterpret_cast<const T*>(scores) + rows[d] * options;
  const double* gains = relevance + d * options;
  int count = 0;
  for (int i = lane; i < options; i += kWarpSize) count += gains[i] > 0;
  count = warp_sum(count);

  double actual = 0, ideal = 0;
  for (int i = lane; i < options; i += kWarpSize) {
    if (gains[i] == 0) continue;
    const int rank = rank_of(row, options, i);
    if (rank <= count) actual += gains[i] * discount(rank);
    ideal += gains[i] * discount(rank_of(gains, options, i));
  }
  actual = warp_sum(actual), ideal = warp_sum(ideal);
  if (lane == 0) result[d] = count ? actual / ideal : kNoNdcg;
}

Launch warp_each(int64_t count, Stream stream) {
  return {static_cast<unsigned>(ceil_div<int64_t>(count, kWarps)), kThreads, 0, stream};
}

}  // namespace

void ranks_cuda(Address scores, bool wide, int64_t rounds, int options, Address truth,
                Address ranks, Stream stream) {
  launch("ranks", wide ? &ranks_kernel<double> : &ranks_kernel<float>, warp_each(rounds, stream),
         scores, rounds, options, pointer<const int64_t>(truth), pointer<int32_t>(ranks));
}

void ndcg_cuda(Address scores, bool wide, int64_t dense, int options, Address rows,
               Address relevance, Address result, Stream stream) {
  launch("ndcg", wide ? &ndcg_kernel<double> : &ndcg_kernel<float>, warp_each(dense, stream),
         scores, dense, options, pointer<const int64_t>(rows), pointer<const double>(relevance),
         pointer<double>(result));
}

}  // namespace vlfast::ranking
