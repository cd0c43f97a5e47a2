// out = dropout(softmax(scale · q·kᵀ)) · v, with the softmax updated once a stage.
#include "attention/tiles.cuh"

namespace vlfast::attention {
namespace {

template <int kWidth>
struct ForwardShared {
  SharedRows<kWidth> q[kWarps];
  typename Pipeline<kWidth>::Stage stages[2];
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth > 64 ? 3 : 4)
    forward_kernel(const __grid_constant__ Problem problem) {
  const Block block(problem, &Direction::queries);
  const Direction& io = problem.directions[block.direction];
  const int column = block.head * kWidth;
  block.clear_filler<kWidth>(io.out.from_column(column));
  if (block.empty()) return;

  auto& shared = *shared_memory<ForwardShared<kWidth>>();
  const Dropout& dropout = problem.dropout;
  WarpRows queries(block);
  if (queries.any()) shared.q[warp()].fetch(io.q.from_column(column), queries.rows);
  Pipeline<kWidth> keys(block.tile, shared.stages, io.k.from_column(column),
                        io.v.from_column(column));
  const uint32_t state[2] = {dropout_state(dropout, block.direction, block.head, queries.row(0)),
                             dropout_state(dropout, block.direction, block.head, queries.row(1))};
  queries.load_ranges(block);
  keys.wait_for_earlier_copies();
  const HeldRows<kWidth> q(shared.q[warp()]);

  // The first stage holds a common key, so from then on every maximum is finite.
  const float scale = problem.scale * kLog2E;
  float maximum[2] = {-INFINITY, -INFINITY};  // of scaled scores
  float total[2] = {};                        // this lane's share of the denominator
  Sums<kWidth> out;

  keys.for_each_stage(kOut, [&](int number, const auto& stage) {
    constexpr int kFragments = Pipeline<kWidth>::kFragments;
    Scores scores[kFragments];
    float highest[2] = {-INFINITY, -INFINITY};
    bool needed = false;
#pragma unroll
    for (int slot = 0; slot < kFragments; ++slot) {
      const Fragment fragment = keys.fragment(number, slot);
      if (!queries.needs(fragment)) continue;
      needed = true;
      q.dot(stage.rows[slot][0], scores[slot]);
      if (!fragment.pairs_with_all()) {
        for_each_score([&](int n, int i) {
          if (!queries.pairs(fragment, n, i)) scores[slot][n][i] = -INFINITY;
        });
      }
      for_each_score(
          [&](int n, int i) { highest[i / 2] = max(highest[i / 2], scores[slot][n][i]); });
    }
    if (!needed) return;

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float next = max(maximum[half], warp_max<4>(highest[half]) * scale);
      const float shrink = fast_exp2(maximum[half] - next);
      maximum[half] = next;
      total[half] *= shrink;
      out.scale(half, shrink);
    }

#pragma unroll
    for (int slot = 0; slot < kFragments; ++slot) {
      const Fragment fragment = keys.fragment(number, slot);
      if (!queries.needs(fragment)) continue;
      Scores& weights = scores[slot];
      for_each_score([&](int n, int i) {
        weights[n][i] = fast_exp2(weights[n][i] * scale - maximum[i / 2]);
        total[i / 2] += weights[n][i];
      });
      if (dropout.active()) {
        for_each_score([&](int n, int i) {
          if (!dropout.keeps(state[i / 2], fragment.row(n, i))) weights[n][i] = 0;
        });
      }
      out.add(weights, stage.rows[slot][1]);
    }
  });
  if (!queries.any()) return;

  float* log_sum = io.log_sum + int64_t{block.head} * io.query_rows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp_sum<4>(total[half]);
    out.scale(half, __fdividef(dropout.scale, sum));
    if (queries.has(half) && lane() % 4 == 0) {
      log_sum[queries.row(half)] = maximum[half] + log2f(sum);
    }
  }
  out.store(io.out.from_column(column), queries.rows, 1, shared.q[warp()]);
}

__global__ void mask_kernel(bool* mask, int direction, int key_rows, Dropout dropout) {
  const uint32_t state = dropout_state(dropout, direction, blockIdx.y, blockIdx.x);
  bool* row = mask + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * key_rows;
  for (int key = threadIdx.x; key < key_rows; key += kWarpSize)
    row[key] = dropout.keeps(state, key);
}

}  // namespace

void forward(const Problem& problem, Stream stream) {
  with_head_width(problem.head_width, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    launch("attention", forward_kernel<kWidth>,
           blocks_for<ForwardShared<kWidth>>(problem, &Direction::queries, stream), problem);
  });
}

void dropout_mask(bool* mask, int direction, int heads, int query_rows, int key_rows,
                  Dropout dropout, Stream stream) {
  launch("attention mask", mask_kernel, {dim3(query_rows, heads), kWarpSize, 0, stream}, mask,
         direction, key_rows, dropout);
}

}  // namespace vlfast::attention
