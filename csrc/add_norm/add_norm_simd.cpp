// add_norm and embed on a CPU, with the formulas of add_norm.cu. A row is read from memory once,
// and stays in the first cache as floats for the passes that follow.
#include "add_norm/cpu.h"
#include "cpu/vectors.h"

namespace vlfast::add_norm {
namespace {

using namespace cpu;

// Normalises the row whose vectors `read(column, count)` gives. `total` is scratch.
template <class T, class Read>
VLFAST_INLINE void normalise(const Norm& norm, int64_t row, float* total, const Read& read) {
  const int width = norm.width;
  Sum sum, squares;
  for_vectors(width, [&](int i, auto count) {
    const Floats t = read(i, count);
    store(total + i, t);
    sum.add(t);
  });
  const float mean = sum.total() / width;
  for_vectors(width, [&](int i, auto count) {
    const Floats centred = first(load(total + i) - mean, count);
    squares.add(centred * centred);
  });
  const float scale = 1 / __builtin_sqrtf(squares.total() / width + norm.eps);

  T* out = static_cast<T*>(norm.out) + row * width;
  T* saved = norm.normalised ? static_cast<T*>(norm.normalised) + row * width : nullptr;
  if (saved) norm.inverse_std[row] = scale;
  for_vectors(width, [&](int i, auto count) {
    const Floats normal = (load(total + i) - mean) * scale;
    store(out + i, normal * load(norm.gain + i, count) + load(norm.shift + i, count), count);
    if (saved) store(saved + i, normal, count);
  });
}

template <class T>
void forward_rows(const Addends addends, const Norm norm, int64_t begin, int64_t end) {
  const Buffer total(whole_vectors(norm.width));
  const T* bias = static_cast<const T*>(addends.bias);
  for (int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(addends.x) + row * norm.width;
    const T* residual = static_cast<const T*>(addends.residual) + row * norm.width;
    const RowDropout drop(addends.dropout, row);
    normalise<T>(norm, row, total.data, [&](int i, auto count) {
      return drop(load(x + i, count) + load(bias + i, count), i) + load(residual + i, count);
    });
  }
}

enum SumOf { kBias, kGain, kShift, kSums };

template <class T>
void backward_rows(const Gradients io, const ColumnSums& all, int64_t begin, int64_t end) {
  const int width = io.width;
  float* const sums = all.start(begin);
  const auto add = [sums, stride = all.stride](SumOf which, int i, Floats x) {
    store(sums + which * stride + i, load(sums + which * stride + i) + x);
  };
  for (int64_t row = begin; row < end; ++row) {
    const T* out_grad = static_cast<const T*>(io.out_grad) + row * width;
    const T* normalised = static_cast<const T*>(io.normalised) + row * width;
    Sum sum, dot;
    for_vectors(width, [&](int i, auto count) {
      const Floats grad = load(out_grad + i, count), normal = load(normalised + i, count);
      add(kGain, i, grad * normal);
      add(kShift, i, grad);
      const Floats gained = grad * load(io.gain + i, count);
      sum.add(gained);
      dot.add(gained * normal);
    });
    const float mean = sum.total() / width, slope = dot.total() / width;
    const float scale = io.inverse_std[row];
    const RowDropout drop(io.dropout, row);
    for_vectors(width, [&](int i, auto count) {
      Floats grad = load(out_grad + i, count) * load(io.gain + i, count);
      grad = (grad - mean - load(normalised + i, count) * slope) * scale;
      store(static_cast<T*>(io.residual_grad) + row * width + i, grad, count);
      if (io.x_grad) {
        grad = drop(grad, i);
        store(static_cast<T*>(io.x_grad) + row * width + i, grad, count);
      }
      add(kBias, i, grad);
    });
  }
}

}  // namespace

template <int>
void forward_cpu(const Addends& addends, const Norm& norm, int threads) {
  for_pieces(norm.rows, row_grain(norm.width), threads, [&](int64_t begin, int64_t end) {
    with_type(addends.bf16,
              [&](auto type) { forward_rows<decltype(type)>(addends, norm, begin, end); });
  });
}

template <int>
void backward_cpu(const Gradients& io, int threads) {
  const ColumnSums sums(io.rows, io.width, kSums);
  for_pieces(io.rows, sums.grain, threads, [&](int64_t begin, int64_t end) {
    with_type(io.bf16, [&](auto type) { backward_rows<decltype(type)>(io, sums, begin, end); });
  });
  sums.add_to(kBias, io.bias_sum);
  sums.add_to(kGain, io.gain_sum);
  sums.add_to(kShift, io.shift_sum);
}

template <int>
void embed_cpu(const Table* tables, int table_count, const Norm& norm, int threads) {
  for_pieces(norm.rows, row_grain(norm.width), threads, [&](int64_t begin, int64_t end) {
    const Buffer total(whole_vectors(norm.width));
    for (int64_t row = begin; row < end; ++row) {
      normalise<float>(norm, row, total.data, [&](int i, auto count) {
        Floats sum = {};
        for (const Table* table = tables; table < tables + table_count; ++table) {
          sum += load(table->values + int64_t{table->indices[row]} * norm.width + i, count);
        }
        return sum;
      });
    }
  });
}

// Threads divide the columns, so that every sum has one owner and runs in the rows' order.
template <int>
void add_to_tables(const Table* tables, int table_count, const float* grad, int64_t rows, int width,
                   int threads) {
  const int grain = (width / threads / 16 + 1) * 16;
  for_pieces(width, grain, threads, [=](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < rows; ++row) {
      const float* source = grad + row * width + begin;
      for (const Table* table = tables; table < tables + table_count; ++table) {
        float* sum = table->values + int64_t{table->indices[row]} * width + begin;
        for_vectors(static_cast<int>(end - begin), [&](int i, auto count) {
          store(sum + i, load(sum + i, count) + load(source + i, count), count);
        });
      }
    }
  });
}

template void forward_cpu<kLanes>(const Addends&, const Norm&, int);
template void backward_cpu<kLanes>(const Gradients&, int);
template void embed_cpu<kLanes>(const Table*, int, const Norm&, int);
template void add_to_tables<kLanes>(const Table*, int, const float*, int64_t, int, int);

}  // namespace vlfast::add_norm
