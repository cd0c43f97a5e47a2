// Ranks and NDCG on the CPU. A rank is one more than the number of options ahead: at 100 options,
// counting them with vector comparisons is several times faster than sorting.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "common/parallel.h"
#include "ranking/order.h"

namespace vlfast::ranking {

constexpr int kLanes = 16;  // probes that are compared together

inline int whole_lanes(int count) { return (count + kLanes - 1) / kLanes * kLanes; }

// counts[p] = how many values exceed probes[p] or, with kOrEqual, reach it. Both arrays have room
// for whole_lanes(probe_count) entries.
template <class T, bool kOrEqual>
VLFAST_INLINE void count_above(const T* values, int size, const T* probes, int probe_count,
                               int* counts) {
  using Count = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;  // as wide as a comparison
  for (int first = 0; first < probe_count; first += kLanes) {
    Count sums[kLanes] = {};
    for (int i = 0; i < size; ++i) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const T probe = probes[first + lane];
        sums[lane] += kOrEqual ? values[i] >= probe : values[i] > probe;
      }
    }
    std::copy_n(sums, kLanes, counts + first);
  }
}

template <class T>
VLFAST_INLINE bool has_nan(const T* row, int options) {
  int nans = 0;
  for (int i = 0; i < options; ++i) nans += std::isnan(row[i]);
  return nans;
}

// rank_of for any row. Without a tie or a NaN, which is usual, two comparisons a value settle it.
template <class T>
VLFAST_INLINE int checked_rank(const T* row, int options, int option) {
  const T score = row[option];
  int above = 0, below = 0;
  for (int i = 0; i < options; ++i) above += row[i] > score, below += row[i] < score;
  if (above + below == options - 1 && !std::isnan(score)) return above + 1;
  return has_nan(row, options) ? kNoRank : rank_of(row, options, option);
}

// Ranks all of a row's values, and keeps its buffers from one row to the next.
template <class T>
class RowRanker {
 public:
  explicit RowRanker(int options)
      : probes_(whole_lanes(options)), above_(probes_.size()), taken_(options) {}

  VLFAST_INLINE void operator()(const T* row, int size, int32_t* ranks) {
    std::copy_n(row, size, probes_.data());
    count_above<T, false>(row, size, probes_.data(), size, above_.data());
    // Values tie exactly when as many lie above each, and take the next ranks in index order.
    std::fill_n(taken_.data(), size, 0);
    for (int i = 0; i < size; ++i) ranks[i] = above_[i] + ++taken_[above_[i]];
  }

 private:
  std::vector<T> probes_;
  std::vector<int> above_, taken_;
};

// ranks[r] = the rank of option truth[r] in scores[r], or kNoRank if that row holds a NaN.
template <class T>
void true_ranks(const T* scores, int64_t rounds, int options, const int64_t* truth, int32_t* ranks,
                int threads) {
  parallel_for(rounds, (1 << 16) / options, threads, [=](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      ranks[r] = checked_rank(scores + r * options, options, int(truth[r]));
    }
  });
}

// ranks [rounds, options], with kNoRank at each NaN's row.
template <class T>
void option_ranks(const T* scores, int64_t rounds, int options, int32_t* ranks, int threads) {
  parallel_for(rounds, (1 << 19) / options / options, threads, [=](int64_t begin, int64_t end) {
    RowRanker<T> rank(options);
    for (int64_t first = begin * options; first < end * options; first += options) {
      if (has_nan(scores + first, options)) {
        std::fill_n(ranks + first, options, kNoRank);
      } else {
        rank(scores + first, options, ranks + first);
      }
    }
  });
}

// result[d] = the NDCG of scores[rows[d]], which hold no NaN, against relevance[d], or kNoNdcg.
// With K options relevant, DCG = sum over ranks i <= K of relevance / log2(i + 1), so only those K
// options need a rank.
template <class T, class R>
void ndcg(const T* scores, int options, const int64_t* rows, int64_t dense, const R* relevance,
          double* result, int threads) {
  std::vector<double> discounts(options + 1);  // entry 0 is for ranks beyond K
  for (int rank = 1; rank <= options; ++rank) discounts[rank] = discount(rank);

  parallel_for(dense, (1 << 19) / options / options, threads, [&](int64_t begin, int64_t end) {
    const int room = whole_lanes(options);
    std::vector<int> relevant(room), above(room), at_least(room), best(room);
    std::vector<T> probes(room);
    std::vector<R> gains(room);
    RowRanker<R> rank_gains(options);
    for (int64_t d = begin; d < end; ++d) {
      const T* row = scores + rows[d] * options;
      const R* labels = relevance + d * options;
      int count = 0;
      for (int i = 0; i < options; ++i) {
        relevant[count] = i;
        count += labels[i] > 0;
      }
      for (int k = 0; k < count; ++k) probes[k] = row[relevant[k]], gains[k] = labels[relevant[k]];
      count_above<T, false>(row, options, probes.data(), count, above.data());
      count_above<T, true>(row, options, probes.data(), count, at_least.data());
      rank_gains(gains.data(), count, best.data());

      double actual = 0, ideal = 0;
      for (int k = 0; k < count; ++k) {
        const bool tied = at_least[k] > above[k] + 1;
        const int rank = tied ? rank_of(row, options, relevant[k]) : above[k] + 1;
        actual += gains[k] * discounts[rank * (rank <= count)];
        ideal += gains[k] * discounts[best[k]];
      }
      result[d] = count ? actual / ideal : kNoNdcg;
    }
  });
}

}  // namespace vlfast::ranking
