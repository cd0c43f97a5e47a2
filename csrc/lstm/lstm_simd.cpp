// With σ the logistic function:
//
//   cell = σ(keep) · cell before + σ(write) · tanh(update),   state = σ(show) · tanh(cell)
#include "cpu/vectors.h"
#include "lstm/cpu.h"

namespace vlfast::lstm {
namespace {

using namespace cpu;

constexpr float kLog2E = 1.442695041f;

VLFAST_INLINE Floats sigmoid(Floats x) {
  const Floats small = cpu::exp2(-kLog2E * magnitude(x));
  return (x < 0.f ? small : splat(1)) / (1.f + small);
}

// Below 1 the quotient would lose its low bits, so a polynomial takes over, a fit within 1e-8.
VLFAST_INLINE Floats tanh(Floats x) {
  const Floats small = cpu::exp2(-2 * kLog2E * magnitude(x)), square = x * x;
  const Floats quotient = (1.f - small) / (1.f + small);
  Floats series = ((-0.000355213368f * square + 0.00228994084f) * square - 0.00793027033f) * square;
  series = (((series + 0.0214757789f) * square - 0.0538759815f) * square + 0.133322817f) * square;
  series = (series - 0.333332919f) * square * x + x;
  return square < 1.f ? series : x < 0.f ? -quotient : quotient;
}

template <class T>
void forward_row(const Step step, int64_t row, const T* recurrent, const T* shared) {
  const int hidden = step.hidden;
  T* const gates = static_cast<T*>(step.gates) + row * 4 * hidden;
  for_vectors(hidden, [&](int i, auto count) {
    const auto gate = [&](int number, auto activation) {
      const int at = number * hidden + i;
      Floats sum = load(gates + at, count);
      if (recurrent) sum += load(recurrent + at, count);
      if (shared) sum += load(shared + at, count);
      sum = activation(sum);
      store(gates + at, sum, count);
      return sum;
    };
    const auto logistic = [](Floats x) { return sigmoid(x); };
    const Floats write = gate(0, logistic), keep = gate(1, logistic), show = gate(3, logistic);
    Floats cell = write * gate(2, [](Floats x) { return tanh(x); });
    if (recurrent) cell += keep * load(step.cells_before + row * hidden + i, count);
    store(step.cells + row * hidden + i, cell, count);
    store(static_cast<T*>(step.states) + row * 2 * hidden + i, show * tanh(cell), count);
  });
}

template <class T>
void backward_row(const Step step, int64_t row, const T* recurrent, float* cell_grads, T* grads) {
  const int hidden = step.hidden;
  const T* const gates = static_cast<const T*>(step.gates) + row * 4 * hidden;
  for_vectors(hidden, [&](int i, auto count) {
    const Floats write = load(gates + i, count), keep = load(gates + hidden + i, count);
    const Floats update = load(gates + 2 * hidden + i, count);
    const Floats show = load(gates + 3 * hidden + i, count);
    const Floats shown = tanh(load(step.cells + row * hidden + i, count));
    Floats before = {};
    if (row < step.carried) before = load(step.cells_before + row * hidden + i, count);

    Floats state_grad = load(static_cast<const T*>(step.states) + row * 2 * hidden + i, count);
    if (recurrent) state_grad += load(recurrent + i, count);
    Floats cell_grad = state_grad * show * (1.f - shown * shown);
    if (recurrent) cell_grad += load(cell_grads + i, count);

    store(grads + i, cell_grad * update * write * (1.f - write), count);
    store(grads + hidden + i, cell_grad * before * keep * (1.f - keep), count);
    store(grads + 2 * hidden + i, cell_grad * write * (1.f - update * update), count);
    store(grads + 3 * hidden + i, state_grad * shown * show * (1.f - show), count);
    store(cell_grads + i, cell_grad * keep, count);
  });
}

// Calls work(T{}, row).
template <class Work>
void for_rows(const Step& step, const Work& work) {
  for_pieces(step.rows, row_grain(4 * step.hidden), step.threads, [&](int64_t begin, int64_t end) {
    with_type(step.bf16, [&](auto type) {
      for (int64_t row = begin; row < end; ++row) work(type, row);
    });
  });
}

}  // namespace

template <int>
void forward(const Step& step, const void* recurrent, const void* table, const int64_t* index) {
  const int64_t width = 4 * step.hidden;
  for_rows(step, [&](auto type, int64_t row) {
    using T = const decltype(type);
    forward_row(step, row, row < step.carried ? static_cast<T*>(recurrent) + row * width : nullptr,
                table ? static_cast<T*>(table) + index[row] * width : nullptr);
  });
}

template <int>
void backward(const Step& step, int64_t handed, const void* recurrent, float* cell_grads,
              void* gate_grads) {
  for_rows(step, [&](auto type, int64_t row) {
    using T = decltype(type);
    const int64_t start = row * step.hidden;
    backward_row(step, row, row < handed ? static_cast<const T*>(recurrent) + start : nullptr,
                 cell_grads + start, static_cast<T*>(gate_grads) + 4 * start);
  });
}

template void forward<kLanes>(const Step&, const void*, const void*, const int64_t*);
template void backward<kLanes>(const Step&, int64_t, const void*, float*, void*);

}  // namespace vlfast::lstm
