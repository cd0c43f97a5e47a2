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

// A tally checks the labels, and adds one to counts[rank] in place of writing the rank.
template <class T, bool kTally = false>
__global__ void __launch_bounds__(kThreads)
    ranks_kernel(Address scores, int64_t rounds, int options, const int64_t* truth, int32_t* ranks,
                 double* counts) {
  const int64_t round = warp_index();
  if (round >= rounds) return;
  const int lane = threadIdx.x % kWarpSize;
  const T* row = reinterpret_cast<const T*>(scores) + round * options;
  const int64_t wanted = truth ? truth[round] : 0;
  const bool inside = !kTally || (0 <= wanted && wanted < options);
  const int option = inside ? static_cast<int>(wanted) : 0;
  int nans = 0, before = 0;
  for (int i = lane; i < options; i += kWarpSize) {
    nans += row[i] != row[i];
    before += ahead(row[i], i, row[option], option);
  }
  const bool spoilt = __any_sync(kAllLanes, nans) || !inside;
  if (truth) {
    before = warp_sum(before);
    const int rank = spoilt ? kNoRank : before + 1;
    if (lane == 0 && kTally) atomicAdd(counts + rank, 1.);  // whole numbers, so in any order
    if (lane == 0 && !kTally) ranks[round] = rank;
    return;
  }
  for (int i = lane; i < options; i += kWarpSize) {
    ranks[round * options + i] = spoilt ? kNoRank : rank_of(row, options, i);
  }
}

// In a tally, rows[d] is one of dialog d's `rounds`, from 1, and bad labels give NaN.
template <class T, class R, bool kTally = false>
__global__ void __launch_bounds__(kThreads)
    ndcg_kernel(Address scores, int64_t dense, int options, const int64_t* rows, const R* relevance,
                double* result, int rounds) {
  const int64_t d = warp_index();
  if (d >= dense) return;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t round = kTally ? d * rounds + rows[d] - 1 : rows[d];
  const T* row = reinterpret_cast<const T*>(scores) + round * options;
  const R* gains = relevance + d * options;
  if constexpr (kTally) {
    int faults = rows[d] < 1 || rows[d] > rounds;
    for (int i = lane; i < options; i += kWarpSize)
      faults += !(gains[i] >= 0 && gains[i] < INFINITY);
    if (__any_sync(kAllLanes, faults)) {
      if (lane == 0) result[d] = NAN;
      return;
    }
  }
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
         scores, rounds, options, pointer<const int64_t>(truth), pointer<int32_t>(ranks),
         pointer<double>(0));
}

void ndcg_cuda(Address scores, bool wide, int64_t dense, int options, Address rows,
               Address relevance, Address result, Stream stream) {
  launch("ndcg", wide ? &ndcg_kernel<double, double> : &ndcg_kernel<float, double>,
         warp_each(dense, stream), scores, dense, options, pointer<const int64_t>(rows),
         pointer<const double>(relevance), pointer<double>(result), 0);
}

void tally_cuda(Address scores, int64_t dialogs, int rounds, int options, Address truth,
                Address round_ids, Address relevance, Address result, Stream stream) {
  double* counts = pointer<double>(result);
  launch("ranks", &ranks_kernel<float, true>, warp_each(dialogs * rounds, stream), scores,
         dialogs * rounds, options, pointer<const int64_t>(truth), pointer<int32_t>(0), counts);
  launch("ndcg", &ndcg_kernel<float, float, true>, warp_each(relevance ? dialogs : 0, stream),
         scores, dialogs, options, pointer<const int64_t>(round_ids),
         pointer<const float>(relevance), counts + options + 1, rounds);
}

}  // namespace vlfast::ranking
