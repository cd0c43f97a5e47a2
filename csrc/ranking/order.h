// The order of a round's options and the marks of special rounds, for the CPU and CUDA alike.
#pragma once

#include <math.h>

#include "common/inline.h"

namespace vlfast::ranking {

constexpr int kNoRank = 0;       // in place of a rank where a score is NaN
constexpr double kNoNdcg = -1.;  // in place of an NDCG where no option is relevant

// Whether option i, of score a, ranks ahead of option j, of score b. Ties go to the lower index.
template <class T>
VLFAST_INLINE bool ahead(T a, int i, T b, int j) {
  return (a > b) | ((a == b) & (i < j));
}

// The rank, from 1, of one option in a row without NaNs.
template <class T>
VLFAST_INLINE int rank_of(const T* row, int options, int option) {
  const T score = row[option];
  int rank = 1;
  for (int i = 0; i < options; ++i) rank += ahead(row[i], i, score, option);
  return rank;
}

VLFAST_INLINE double discount(int rank) { return 1 / log2(rank + 1.); }

}  // namespace vlfast::ranking
