// Binds the building of a plan's work, and the CPU kernel that reads it.
#include <pybind11/stl.h>

#include <cstring>
#include <optional>

#include "attention/arguments.h"
#include "attention/cpu.h"
#include "attention/work.h"
#include "common/bindings.h"
#include "cpu/runtime.h"

namespace vlfast::attention {
namespace {

py::tuple work(const Array<int32_t>& runs, const std::optional<Array<int32_t>>& own, int query_rows,
               int key_rows) {
  if (query_rows < 0 || key_rows < 0 || runs.ndim() != 2 || runs.shape(1) != 4 ||
      (own && (own->ndim() != 2 || own->shape(0) != query_rows || own->shape(1) != 2))) {
    throw py::value_error(
        "Attention plan: runs must have shape [runs, 4] and own [query_rows, 2], with no row "
        "count negative.");
  }
  const auto* run_data = reinterpret_cast<const Run*>(runs.data());
  const auto* own_data = own ? reinterpret_cast<const Range*>(own->data()) : nullptr;
  const auto run_count = static_cast<int>(runs.shape(0));
  Work built;
  {
    py::gil_scoped_release release;
    built = build_work(run_data, run_count, own_data, query_rows, key_rows);
  }
  return py::make_tuple(to_array(built.words), built.query_tiles, built.key_tiles);
}

const Binding binding([](py::module_& module) { module.def("attention_work", work); });

}  // namespace
}  // namespace vlfast::attention

namespace vlfast::attention::host {
namespace {

Matrix matrix(Rows rows, int64_t offset = 0) {
  return {pointer<char>(rows.first + offset), rows.second};
}

// A run's tiles follow one another, and no other run has their common keys.
void add_tasks(const Tile* tiles, int count, int direction, std::vector<Task>& tasks) {
  for (int i = 0; i < count && tiles[i].rows.start < tiles[i].rows.end; ++i) {
    const Tile& tile = tiles[i];
    if (!i || tile.common.start != tiles[i - 1].common.start) {
      tasks.push_back({direction, tile.rows, tile.common, {}});
    }
    Task& task = tasks.back();
    task.queries.end = tile.rows.end;
    if (tile.own.start == tile.own.end) continue;
    task.own = {task.own.end ? task.own.start : tile.own.start, tile.own.end};
  }
}

void zero_filler(const Tile* tiles, int count, Matrix target, int64_t bytes) {
  for (int64_t word = 0; word < 2 * count; ++word) {
    for (uint32_t bits = tiles[word / 2].filler[word % 2]; bits; bits &= bits - 1) {
      std::memset(target.data + (32 * word + __builtin_ctz(bits)) * target.stride, 0, bytes);
    }
  }
}

// The backward pass if there are `gradients`, and otherwise the forward pass.
void attend(const std::vector<Inputs>& inputs, const std::vector<Gradients>& gradients, int heads,
            int head_width, Address seed, double rate, bool bf16, int threads) {
  if (inputs.size() > 2) throw py::value_error("attention: at most two directions");
  const bool backward = !gradients.empty();
  const int64_t bytes = int64_t{heads} * head_width * (bf16 ? 2 : 4);  // of a row of Q, K or V
  Problem problem = {{}, nullptr, 0, heads, head_width, bf16, {seed, rate}, threads};
  std::vector<Task> tasks;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [work, query_tiles, key_tiles, query_rows, q, kv, out, log_sum] = inputs[i];
    const auto* tiles = pointer<const Tile>(work);
    add_tasks(tiles, query_tiles, static_cast<int>(i), tasks);
    Direction& io = problem.directions[i];
    io.own = reinterpret_cast<const Range*>(tiles + query_tiles + key_tiles);
    io.q = matrix(q), io.k = matrix(kv), io.v = matrix(kv, bytes), io.out = matrix(out);
    if (backward) {
      const auto& [d_q, d_kv, records] = gradients.at(i);
      io.d_q = matrix(d_q), io.d_k = matrix(d_kv), io.d_v = matrix(d_kv, bytes);
      zero_filler(tiles + query_tiles, key_tiles, io.d_k, 2 * bytes);
    }
    zero_filler(tiles, query_tiles, backward ? io.d_q : io.out, bytes);
  }
  problem.tasks = tasks.data(), problem.task_count = static_cast<int>(tasks.size());
  cpu::with_lanes([&](auto lanes) { run<lanes.value>(problem, backward); });
}

// Writes [heads, query_rows, key_rows], true where a weight is kept.
void write_mask(Address mask, int direction, int heads, int query_rows, int key_rows, Address seed,
                double rate) {
  const Dropout dropout(seed, rate);
  bool* next = pointer<bool>(mask);
  for (int head = 0; head < heads; ++head) {
    for (int query = 0; query < query_rows; ++query) {
      const uint32_t state = dropout.query_state(direction, head, query);
      for (int key = 0; key < key_rows; ++key) *next++ = dropout.keeps(state, key);
    }
  }
}

const Binding binding([](py::module_& module) {
  module.def("attention_cpu", attend, Unlocked());
  module.def("attention_dropout_mask_cpu", write_mask, Unlocked());
});

}  // namespace
}  // namespace vlfast::attention::host
