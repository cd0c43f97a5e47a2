// With Φ and φ the normal distribution and its density:
//
//   GELU(h) = h Φ(h),   GELU'(h) = Φ(h) + h φ(h)
#include "bias_gelu/cpu.h"
#include "cpu/vectors.h"

namespace vlfast::bias_gelu {
namespace {

using namespace cpu;

struct Normal {
  Floats bell;        // exp(-h² / 2)
  Floats cumulative;  // Φ(h)

  // The tail is the bell times a polynomial in 1 / (1 + 0.3 |h|), a minimax fit within 7e-8.
  VLFAST_INLINE explicit Normal(Floats h) : bell(cpu::exp2(-0.7213475204f * h * h)) {
    const Floats t = 1.f / (1.f + 0.3f * magnitude(h));
    Floats tail = (-0.0681107971f * t + 0.178067764f) * t + 0.045103019f;
    tail = (((tail * t + 0.0951096999f) * t + 0.13254804f) * t + 0.117282204f) * t * bell;
    cumulative = h < 0.f ? tail : 1.f - tail;
  }
};

template <class T>
void forward_rows(const Problem problem, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const T* hidden = static_cast<const T*>(problem.hidden) + row * problem.width;
    T* out = static_cast<T*>(problem.out) + row * problem.width;
    for_vectors(problem.width, [&](int i, auto count) {
      Floats h = load(hidden + i, count);
      if (problem.bias) h += load(problem.bias + i, count);
      store(out + i, h * Normal(h).cumulative, count);
    });
  }
}

template <class T>
void backward_rows(const Problem problem, const T* grads, float* sums, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const int64_t start = row * problem.width;
    for_vectors(problem.width, [&](int i, auto count) {
      Floats grad = load(grads + start + i, count);
      if (problem.hidden) {
        Floats h = load(static_cast<const T*>(problem.hidden) + start + i, count);
        if (problem.bias) h += load(problem.bias + i, count);
        const Normal normal(h);
        grad *= normal.cumulative + 0.3989422804f * h * normal.bell;
        store(static_cast<T*>(problem.out) + start + i, grad, count);
      }
      store(sums + i, load(sums + i) + grad);
    });
  }
}

}  // namespace

template <int>
void forward(const Problem& problem) {
  const int64_t grain = row_grain(problem.width);
  for_pieces(problem.rows, grain, problem.threads, [&](int64_t begin, int64_t end) {
    with_type(problem.bf16, [&](auto type) { forward_rows<decltype(type)>(problem, begin, end); });
  });
}

template <int>
void backward(const Problem& problem, const void* grad, float* bias_sum) {
  const ColumnSums sums(problem.rows, problem.width, 1);
  for_pieces(problem.rows, sums.grain, problem.threads, [&](int64_t begin, int64_t end) {
    with_type(problem.bf16, [&](auto type) {
      const auto* grads = static_cast<const decltype(type)*>(grad);
      backward_rows(problem, grads, sums.start(begin), begin, end);
    });
  });
  sums.add_to(0, bias_sum);
}

template void forward<kLanes>(const Problem&);
template void backward<kLanes>(const Problem&, const void*, float*);

}  // namespace vlfast::bias_gelu
