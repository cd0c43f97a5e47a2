// With p the softmax, m the dropout factor (0 or 1 / (1 − rate)) and d_p = m ∘ d_out·vᵀ:
//
//   δ = Σ p ∘ d_p over keys      d_q = scale · d_s·k      d_v = (m ∘ p)ᵀ·d_out
//   d_s = p ∘ (d_p − δ)          d_k = scale · d_sᵀ·q
//
// One pass holds queries and one holds keys, and both recompute p. So every sum has one owner: no
// atomics, no float32 copy of a gradient, and no differences between runs.
//
// δ also equals out · d_out, but where one key takes most of the weight, d_p − δ then fails to
// cancel by the rounding of `out`. So δ takes a sweep of its own over the keys.
#include "attention/tiles.cuh"

namespace vlfast::attention {
namespace {

template <int kWidth, bool kWithRecords>
struct BackwardShared {
  SharedRows<kWidth> held[kWarps][2];
  typename Pipeline<kWidth, kWithRecords>::Stage stages[2];
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth > 64 ? 2 : 4)
    query_kernel(const __grid_constant__ Problem problem) {
  const Block block(problem, &Direction::queries);
  const Direction& io = problem.directions[block.direction];
  const int column = block.head * kWidth;
  block.clear_filler<kWidth>(io.d_q.from_column(column));
  if (block.empty()) return;

  auto& shared = *shared_memory<BackwardShared<kWidth, false>>();
  auto& held = shared.held[warp()];
  const Dropout& dropout = problem.dropout;
  WarpRows queries(block);
  if (queries.any()) {
    held[0].fetch(io.q.from_column(column), queries.rows);
    held[1].fetch(io.out.from_column(column), queries.rows);
  }
  Pipeline<kWidth> keys(block.tile, shared.stages, io.k.from_column(column),
                        io.v.from_column(column));

  const int64_t first_record = int64_t{block.head} * io.query_rows;
  QueryRecord records[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = queries.row(half);
    if (queries.has(half)) records[half].log_sum = io.log_sum[first_record + row];
    records[half].dropout_state = dropout_state(dropout, block.direction, block.head, row);
  }
  queries.load_ranges(block);
  keys.wait_for_earlier_copies();

  const HeldRows<kWidth> q(held[0]), d_out(held[1]);
  const float scale = problem.scale * kLog2E;
  Scores p, d_p;
  const auto recompute = [&](Fragment fragment, const auto& k, const auto& v) {
    q.dot(k, p);
    d_out.dot(v, d_p);
    for_each_score([&](int n, int i) {
      const float weight = fast_exp2(p[n][i] * scale - records[i / 2].log_sum);
      p[n][i] = queries.pairs(fragment, n, i) ? weight : 0;
    });
    if (!dropout.active()) return;
    for_each_score([&](int n, int i) {
      const bool kept = dropout.keeps(records[i / 2].dropout_state, fragment.row(n, i));
      d_p[n][i] = kept ? d_p[n][i] * dropout.scale : 0;
    });
  };

  keys.for_each_fragment(kOut, queries, [&](Fragment fragment, auto& k, auto& v, auto) {
    recompute(fragment, k, v);
    for_each_score([&](int n, int i) { records[i / 2].delta += p[n][i] * d_p[n][i]; });
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    QueryRecord& record = records[half];
    record.delta = warp_sum<4>(record.delta);
    record.own_log_sum = queries.owns_any(half) ? record.log_sum : INFINITY;
    if (queries.has(half) && lane() % 4 == 0) io.records[first_record + queries.row(half)] = record;
  }

  Sums<kWidth> d_q;
  keys.for_each_fragment(kBack, queries, [&](Fragment fragment, auto& k, auto& v, auto) {
    recompute(fragment, k, v);
    Scores d_s;
    for_each_score([&](int n, int i) { d_s[n][i] = p[n][i] * (d_p[n][i] - records[i / 2].delta); });
    d_q.add(d_s, k);
  });
  if (queries.any()) d_q.store(io.d_q.from_column(column), queries.rows, problem.scale, held[0]);
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth > 64 ? 2 : 3)
    key_kernel(const __grid_constant__ Problem problem) {
  const Block block(problem, &Direction::keys);
  const Direction& io = problem.directions[block.direction];
  const int column = block.head * kWidth;
  block.clear_filler<kWidth>(io.d_k.from_column(column));
  block.clear_filler<kWidth>(io.d_v.from_column(column));
  if (block.empty()) return;

  auto& shared = *shared_memory<BackwardShared<kWidth, true>>();
  auto& held = shared.held[warp()];
  const Dropout& dropout = problem.dropout;
  WarpRows keys(block);
  if (keys.any()) {
    held[0].fetch(io.k.from_column(column), keys.rows);
    held[1].fetch(io.v.from_column(column), keys.rows);
  }
  Pipeline<kWidth, true> queries(block.tile, shared.stages, io.q.from_column(column),
                                 io.out.from_column(column),
                                 io.records + int64_t{block.head} * io.query_rows);
  keys.load_ranges(block);
  queries.wait_for_earlier_copies();

  const HeldRows<kWidth> k(held[0]), v(held[1]);
  const float scale = problem.scale * kLog2E;
  Sums<kWidth> d_k, d_v;
  queries.for_each_fragment(kOut, keys, [&](Fragment fragment, auto& q, auto& d_out, auto records) {
    Scores scores, d_p, kept_p, d_s;  // transposed: a row is a key
    k.dot(q, scores);
    v.dot(d_out, d_p);
    for_each_score([&](int n, int i) {
      const QueryRecord query = records[column_in_fragment(n, i)];
      const float log_sum = fragment.own ? query.own_log_sum : query.log_sum;
      const float weight = fast_exp2(scores[n][i] * scale - log_sum);
      const float p = keys.pairs(fragment, n, i) ? weight : 0;
      const bool kept = dropout.keeps(query.dropout_state, keys.row(i / 2));
      kept_p[n][i] = kept ? p : 0;
      d_s[n][i] = p * ((kept ? d_p[n][i] * dropout.scale : 0) - query.delta);
    });
    d_v.add(kept_p, d_out);
    d_k.add(d_s, q);
  });
  if (!keys.any()) return;
  d_k.store(io.d_k.from_column(column), keys.rows, problem.scale, held[0]);
  d_v.store(io.d_v.from_column(column), keys.rows, dropout.scale, held[1]);
}

}  // namespace

void backward(const Problem& problem, Stream stream) {
  with_head_width(problem.head_width, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    launch("attention backward (queries)", query_kernel<kWidth>,
           blocks_for<BackwardShared<kWidth, false>>(problem, &Direction::queries, stream),
           problem);
    launch("attention backward (keys)", key_kernel<kWidth>,
           blocks_for<BackwardShared<kWidth, true>>(problem, &Direction::keys, stream), problem);
  });
}

}  // namespace vlfast::attention
