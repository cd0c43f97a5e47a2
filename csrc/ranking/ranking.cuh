// The CUDA forms of ranking.h, on contiguous arrays. Scores are float64 if `wide`, else float32.
// Indices are int64, ranks int32, and relevance and NDCG float64.
#pragma once

#include "common/launch.cuh"

namespace vlfast::ranking {

// Ranks each round's option truth[r] or, where `truth` is 0, all of its options.
void ranks_cuda(Address scores, bool wide, int64_t rounds, int options, Address truth,
                Address ranks, Stream stream);

void ndcg_cuda(Address scores, bool wide, int64_t dense, int options, Address rows,
               Address relevance, Address result, Stream stream);

}  // namespace vlfast::ranking
