// Attention on a CPU, with the formulas of forward.cu and backward.cu.
//
// One thread takes one head of one run, so every sum has one owner. It copies that head's keys and
// values to float32, and takes the queries in blocks. A block's scores are held [keys, queries],
// a query to a lane: softmax, masks and dropout then never mix lanes, and keys need no padding.
// The backward pass repeats the softmax, so the forward pass saves nothing.
#include "attention/cpu.h"
#include "cpu/product.h"

namespace vlfast::attention::host {
namespace {

using namespace cpu;

// Where queries have own keys, a block meets all of them, so a shorter one wastes less.
constexpr int kBlock = kLanes == 16 ? 64 : 48, kOwnBlock = kLanes == 16 ? 32 : 24;
constexpr float kLog2E = 1.4426950409f, kInfinity = __builtin_huge_valf();

VLFAST_INLINE int size(Range range) { return range.end - range.start; }

// Keys that a block meets, which follow one another in the plan, the copies and the scores.
struct Segment {
  Range keys;
  int copied_at, scored_at;
};

// The scratch memory of one thread, and the work of one head at a time.
class Head {
 public:
  Head(const Problem& problem, bool backward, int most_keys)
      : problem_(problem),
        backward_(backward),
        width_(problem.head_width),
        // Rows of 64 or 128 floats would share a few of the cache's sets.
        stride_(whole_vectors(width_) + (width_ % 64 ? 0 : 16)),
        scale_(1 / __builtin_sqrtf(static_cast<float>(width_))),
        memory_(int64_t{most_keys} * (2 * stride_ + kBlock) * (1 + backward) + kBlock * stride_),
        lookahead_(width_ * (problem.bf16 ? 2 : 4)) {
    float* next = memory_.data;
    const auto take = [&](int64_t rows, int64_t stride) {
      next += rows * stride;
      return Vectors{next - rows * stride, stride};
    };
    k_ = take(most_keys, stride_), v_ = take(most_keys, stride_), p_ = take(most_keys, kBlock);
    work_ = take(kBlock, stride_);
    if (!backward) return;
    d_k_ = take(most_keys, stride_), d_v_ = take(most_keys, stride_);
    d_s_ = take(most_keys, kBlock);
  }

  // `next` is the task whose head number `next_head` will follow, if any.
  void run(const Task& task, int head, const Task* next, int next_head) {
    task_ = task, head_ = head, io_ = problem_.directions[task.direction];
    const int common = size(task.common);
    const Segment all[] = {{task.common, 0, 0}, {task.own, common, common}};
    for (const Segment& segment : all) {
      copy_in(io_.k, segment.keys, k_.from_row(segment.copied_at));
      copy_in(io_.v, segment.keys, v_.from_row(segment.copied_at));
    }
    if (backward_) {  // the first block writes the common keys' sums afresh
      const int64_t bytes = size(task.own) * stride_ * sizeof(float);
      __builtin_memset(d_k_.row(common), 0, bytes);
      __builtin_memset(d_v_.row(common), 0, bytes);
    }

    const int most = size(task.own) ? kOwnBlock : kBlock;
    int start = task.queries.start;
    for (int blocks = (size(task.queries) + most - 1) / most; blocks; --blocks) {
      const int rest = task.queries.end - start;
      const int count = blocks == 1 ? rest : whole_vectors((rest + blocks - 1) / blocks);
      look_ahead({start, start + count}, next, next_head);
      begin_block({start, start + count});
      backward_ ? backward_block() : forward_block();
      start += count;
    }

    if (!backward_) return;
    for (const Segment& segment : all) {
      copy_out(d_k_.from_row(segment.copied_at), segment.keys, io_.d_k);
      copy_out(d_v_.from_row(segment.copied_at), segment.keys, io_.d_v);
    }
  }

 private:
  // What this block will write and the next will read. The last blocks also fetch the next head.
  void look_ahead(Range block, const Task* next, int next_head) {
    const int bytes = width_ * (problem_.bf16 ? 2 : 4);
    const auto fetch = [&](Matrix matrix, Range rows, int head) {
      const char* first = matrix.data + rows.start * matrix.stride + head * bytes;
      lookahead_.add(first, matrix.stride, size(rows));
    };
    const auto fetch_queries = [&](const Direction& io, Range rows, int head) {
      if (size(rows) > size(block)) rows.end = rows.start + size(block);
      fetch(io.q, rows, head);
      if (backward_) fetch(io.out, rows, head);
    };
    lookahead_.clear();
    fetch(backward_ ? io_.d_q : io_.out, block, head_);
    if (block.end < task_.queries.end) {
      fetch_queries(io_, {block.end, task_.queries.end}, head_);
      if (task_.queries.end - block.end > kBlock) return;
    }
    if (backward_) fetch(io_.d_k, task_.common, head_), fetch(io_.d_v, task_.common, head_);
    if (!next) return;
    const Direction& io = problem_.directions[next->direction];
    fetch(io.k, next->common, next_head), fetch(io.v, next->common, next_head);
    fetch_queries(io, next->queries, next_head);
  }

  // Finds the keys that these queries meet, and leaves their scores in p_.
  void begin_block(Range queries) {
    queries_ = queries;
    Range span = {};
    for (int lane = 0; lane < whole_vectors(size(queries)); ++lane) {
      const int query = queries.start + lane;
      const Range own = size(task_.own) && query < queries.end ? io_.own[query] : Range{};
      own_starts_[lane] = own.start, own_ends_[lane] = own.end;
      if (size(own)) span = {size(span) ? span.start : own.start, own.end};
      if (problem_.dropout.active()) {
        states_[lane] = problem_.dropout.query_state(task_.direction, head_, query);
      }
    }
    const int common = size(task_.common);
    segments_[0] = {task_.common, 0, 0};
    segments_[1] = {span, size(span) ? common + span.start - task_.own.start : 0, common};
    pair_with_keys(io_.q, k_, p_);
  }

  void forward_block() {
    float factors[kBlock];
    for (int lane = 0; lane < size(queries_); lane += kLanes) {
      Sum sum;
      for_weights(lane, [&](float* score, int, Floats weight, Ints kept) {
        sum.add(weight);
        store(score, kept ? weight : Floats{});
      });
      store(factors + lane, problem_.dropout.scale / sum.by_lane());
    }
    sum_over_keys(p_, v_);
    copy_out(work_, queries_, io_.out, factors);
  }

  void backward_block() {
    pair_with_keys(io_.out, v_, d_s_);
    const int keys = segments_[1].scored_at + size(segments_[1].keys);
    const float keep_scale = problem_.dropout.scale, d_scale = keep_scale * scale_;
    for (int lane = 0; lane < size(queries_); lane += kLanes) {
      float *const p = p_.data + lane, *const d_s = d_s_.data + lane;
      Sum sum, dot;
      for_weights(lane, [&](float* score, int at, Floats weight, Ints kept) {
        const Floats d_p = kept ? load(d_s + at) : Floats{};
        sum.add(weight);
        dot.add(weight * d_p);
        store(d_s + at, d_p);
        store(score, kept ? weight : -weight);  // the sign remembers the mask
      });
      const Floats delta = dot.by_lane() / sum.by_lane();
      const Floats to_p = keep_scale / sum.by_lane(), to_d_s = d_scale / sum.by_lane();
      for (int at = 0; at < keys * kBlock; at += kBlock) {
        const Floats weight = load(p + at);
        store(d_s + at, magnitude(weight) * to_d_s * (load(d_s + at) - delta));
        store(p + at, larger(Floats{}, weight) * to_p);
      }
    }
    sum_over_keys(d_s_, k_);
    copy_out(work_, queries_, io_.d_q);
    sum_over_queries(d_s_, io_.q, d_k_);
    sum_over_queries(p_, io_.out, d_v_);
  }

  // Calls visit(score, its row's offset, exp(score - the largest), whether dropout keeps it) for
  // each key and the vector of queries from `lane` on. A key that a query does not see has weight
  // 0.
  template <class Visit>
  VLFAST_INLINE void for_weights(int lane, const Visit& visit) const {
    float* const scores = p_.data + lane;
    const Segment common = segments_[0], own = segments_[1];
    Floats top = splat(-kInfinity), other = top;  // two chains, as in Sum
    for (int at = 0; at < size(common.keys) * kBlock; at += kBlock) {
      const Floats next = larger(load(scores + at), other);
      other = top, top = next;
    }
    top = larger(top, other);
    const auto starts = read<Ints>(own_starts_ + lane, Whole{});
    const auto ends = read<Ints>(own_ends_ + lane, Whole{});
    float* score = scores + own.scored_at * kBlock;
    for (int key = own.keys.start; key < own.keys.end; ++key, score += kBlock) {
      const Ints owns = (starts <= key) & (key < ends);
      const Floats seen = owns ? load(score) : splat(-kInfinity);
      store(score, seen);
      top = larger(seen, top);
    }

    const float scale = scale_ * kLog2E;
    const Dropout dropout = problem_.dropout;
    for (const Segment segment : segments_) {
      const int first = segment.scored_at * kBlock, last = first + size(segment.keys) * kBlock;
      const auto weight = [&](int at) { return cpu::exp2((load(scores + at) - top) * scale); };
      if (!dropout.active()) {
        for (int at = first; at < last; at += kBlock) visit(scores + at, at, weight(at), ~Ints{});
        continue;
      }
      Bits states = read<Bits>(states_ + lane, Whole{}) + segment.keys.start * Dropout::kColumnStep;
      for (int at = first; at < last; at += kBlock, states += Dropout::kColumnStep) {
        visit(scores + at, at, weight(at), dropout.passes(states));
      }
    }
  }

  // With so few queries, a library would take dot products, which round less than one long sum.
  void product(const Product& factors, int columns) {
    (size(task_.queries) <= 4 ? multiply_finely : multiply)(factors, columns, lookahead_);
  }

  // pairs [keys, queries] = keys · the block's rows of `source`, transposed.
  void pair_with_keys(Matrix source, Vectors keys, Vectors pairs) {
    const int count = size(queries_), width = width_;
    const Vectors turned = {work_.data, kBlock};
    with_type(problem_.bf16, [&](auto type) {
      for (int row = 0; row < count; row += kLanes) {
        const decltype(type)* rows[kLanes];  // spare lanes repeat the last query
        for (int i = 0; i < kLanes; ++i) {
          rows[i] = head_of(source, queries_.start + (row + i < count ? row + i : count - 1), type);
        }
        for_vectors(width, [&](int column, auto columns) {
          Floats square[kLanes];
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + column, columns);
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) store(turned.row(column + i) + row, square[i]);
        });
      }
    });
    for (const Segment& segment : segments_) {
      const Scalars left = keys.from_row(segment.copied_at).scalars();
      product({left, turned, pairs.from_row(segment.scored_at), size(segment.keys), width, false},
              count);
    }
  }

  // work_ = pairsᵀ · keys.
  void sum_over_keys(Vectors pairs, Vectors keys) {
    for (const Segment& segment : segments_) {
      product({pairs.from_row(segment.scored_at).transposed(), keys.from_row(segment.copied_at),
               work_, size(queries_), size(segment.keys), segment.scored_at > 0},
              width_);
    }
  }

  // sums += pairs · the block's rows of `source`.
  void sum_over_queries(Vectors pairs, Matrix source, Vectors sums) {
    copy_in(source, queries_, work_);
    for (const Segment& segment : segments_) {
      const bool add = segment.scored_at > 0 || queries_.start > task_.queries.start;
      product({pairs.from_row(segment.scored_at).scalars(), work_, sums.from_row(segment.copied_at),
               size(segment.keys), size(queries_), add},
              width_);
    }
  }

  template <class T>
  VLFAST_INLINE T* head_of(Matrix matrix, int row, T) const {
    return reinterpret_cast<T*>(matrix.data + row * matrix.stride) + head_ * width_;
  }

  // Pads each row with zeros to whole vectors.
  void copy_in(Matrix source, Range rows, Vectors target) const {
    const int width = width_;
    with_type(problem_.bf16, [&](auto type) {
      for (int row = rows.start; row < rows.end; ++row) {
        const auto* from = head_of(source, row, type);
        float* to = target.row(row - rows.start);
        for_vectors(width, [&](int i, auto count) { store(to + i, load(from + i, count)); });
      }
    });
  }

  void copy_out(Vectors source, Range rows, Matrix target, const float* factors = nullptr) const {
    const int width = width_;
    with_type(problem_.bf16, [&](auto type) {
      for (int row = rows.start; row < rows.end; ++row) {
        const float* from = source.row(row - rows.start);
        const float factor = factors ? factors[row - rows.start] : 1;
        auto* to = head_of(target, row, type);
        for_vectors(width,
                    [&](int i, auto count) { store(to + i, load(from + i) * factor, count); });
      }
    });
  }

  const Problem& problem_;
  const bool backward_;
  const int width_;
  const int64_t stride_;
  const float scale_;
  const Buffer memory_;
  Lookahead lookahead_;

  // Of the head.
  Task task_;
  int head_;
  Direction io_;
  Vectors k_, v_, d_k_, d_v_;  // [the common keys and then the own ones, width]

  // Of the block.
  Range queries_;
  Segment segments_[2];
  int32_t own_starts_[kBlock], own_ends_[kBlock];
  uint32_t states_[kBlock];
  Vectors work_;     // [queries, width] or its transpose, for one product at a time
  Vectors p_, d_s_;  // [keys, queries]
};

}  // namespace

template <int>
void run(const Problem& problem, bool backward) {
  const int heads = problem.heads;
  const int64_t count = int64_t{problem.task_count} * heads;
  // Neighbouring heads share cache lines and pages, so a piece is a whole run if there are many.
  const int64_t share = 1 + count / (8 * problem.threads);
  for_pieces(count, share < heads ? share : heads, problem.threads,
             [&](int64_t begin, int64_t end) {
               int most_keys = 0;
               for (int64_t i = begin / heads; i * heads < end; ++i) {
                 const int keys = size(problem.tasks[i].common) + size(problem.tasks[i].own);
                 if (keys > most_keys) most_keys = keys;
               }
               Head head(problem, backward, most_keys);
               for (int64_t i = begin; i < end; ++i) {
                 const Task* next = i + 1 < end ? problem.tasks + (i + 1) / heads : nullptr;
                 head.run(problem.tasks[i / heads], static_cast<int>(i % heads), next,
                          static_cast<int>((i + 1) % heads));
               }
             });
}

template void run<kLanes>(const Problem&, bool);

}  // namespace vlfast::attention::host
