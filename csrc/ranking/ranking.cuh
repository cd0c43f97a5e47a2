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

// Both, for float32 scores [dialogs, rounds, options] and relevance, or no relevance, with labels
// that nobody has checked. `result` starts as zeros, and gets the number of rounds with each rank
// from 0 to `options`, then each dialog's NDCG.
void tally_cuda(Address scores, int64_t dialogs, int rounds, int options, Address truth,
                Address round_ids, Address relevance, Address result, Stream stream);

}  // namespace vlfast::ranking
