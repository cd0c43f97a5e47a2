#include <pybind11/stl.h>

#include <cmath>

#include "attention/arguments.h"
#include "attention/attention.h"
#include "common/bindings.h"

namespace vlfast::attention {
namespace {

Matrix matrix(Rows rows) { return {pointer<char>(rows.first), rows.second}; }

Problem describe(const std::vector<Inputs>& inputs, int heads, int head_width, Dropout dropout) {
  if (inputs.size() > 2) throw py::value_error("attention: at most two directions");
  Problem problem = {{}, heads, head_width, 1 / std::sqrt(static_cast<float>(head_width)), dropout};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [work, query_tiles, key_tiles, query_rows, q, kv, out, log_sum] = inputs[i];
    const auto* tiles = pointer<const Tile>(work);
    const auto* ranges = reinterpret_cast<const Range*>(tiles + query_tiles + key_tiles);
    Direction& io = problem.directions[i];
    io.queries = {tiles, ranges, query_tiles};
    io.keys = {tiles + query_tiles, ranges + query_rows, key_tiles};
    io.query_rows = query_rows;
    io.q = matrix(q);
    io.k = matrix(kv);
    io.v = io.k.from_column(heads * head_width);
    io.out = matrix(out);
    io.log_sum = pointer<float>(log_sum);
  }
  return problem;
}

void run_forward(const std::vector<Inputs>& inputs, int heads, int head_width, Address seed,
                 double rate, Stream stream) {
  forward(describe(inputs, heads, head_width, {seed, rate}), stream);
}

void run_backward(const std::vector<Inputs>& inputs, const std::vector<Gradients>& gradients,
                  int heads, int head_width, Address seed, double rate, Stream stream) {
  Problem problem = describe(inputs, heads, head_width, {seed, rate});
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [d_q, d_kv, records] = gradients.at(i);
    Direction& io = problem.directions[i];
    io.d_q = matrix(d_q);
    io.d_k = matrix(d_kv);
    io.d_v = io.d_k.from_column(heads * head_width);
    io.records = pointer<QueryRecord>(records);
  }
  backward(problem, stream);
}

void run_mask(Address mask, int direction, int heads, int query_rows, int key_rows, Address seed,
              double rate, Stream stream) {
  dropout_mask(pointer<bool>(mask), direction, heads, query_rows, key_rows, {seed, rate}, stream);
}

const Binding binding([](py::module_& module) {
  module.def("attention_forward", run_forward);
  module.def("attention_backward", run_backward);
  module.def("attention_dropout_mask", run_mask);
});

}  // namespace
}  // namespace vlfast::attention
