#include "cpu/runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <vector>

#include "common/parallel.h"

namespace vlfast::cpu {
namespace {

constexpr int kLineFloats = 16;
constexpr std::align_val_t kLine{kLineFloats * sizeof(float)};
constexpr int64_t kMostSummedPieces = 128, kFewestSummedRows = 32;

// What `#pragma omp parallel` calls, in the OpenMP runtime that torch has loaded. Its threads spin
// for a while after each of torch's ops, so threads of our own would compete with them for cores.
using Team = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

Team torchs_team() {
  static const auto team = reinterpret_cast<Team>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return team;
}

struct Job {
  int64_t count, grain;
  Piece piece;
  const void* body;
  std::atomic<int64_t> taken{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void run(int64_t begin) noexcept {
    try {
      piece(body, begin, std::min(begin + grain, count));
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }

  static void work(void* data) {
    Job& job = *static_cast<Job*>(data);
    for (int64_t begin; (begin = job.taken.fetch_add(job.grain)) < job.count;) job.run(begin);
  }
};

}  // namespace

void run_pieces(int64_t count, int64_t grain, int threads, Piece piece, const void* body) {
  Job job = {count, grain, piece, body};
  if (threads < 2 || count <= grain) {
    Job::work(&job);
  } else if (const Team team = torchs_team()) {
    team(Job::work, &job, threads, 0);  // a smaller team would end some of the pool's threads
  } else {
    parallel_for(count, grain, threads, [&](int64_t begin, int64_t) { job.run(begin); });
  }
  if (job.error) std::rethrow_exception(job.error);
}

Buffer::Buffer(int64_t count) : data(new (kLine) float[count]) {}
Buffer::~Buffer() { operator delete[](data, kLine); }

ColumnSums::ColumnSums(int64_t rows, int width, int count)
    : grain(std::max(kFewestSummedRows, (rows + kMostSummedPieces - 1) / kMostSummedPieces)),
      stride((width + kLineFloats - 1) / kLineFloats * kLineFloats),
      pieces_((rows + grain - 1) / grain),
      width_(width),
      count_(count),
      sums_(pieces_ * count * stride) {}

float* ColumnSums::start(int64_t row) const {
  float* sums = sums_.data + row / grain * count_ * stride;
  std::fill_n(sums, count_ * stride, 0.f);
  return sums;
}

void ColumnSums::add_to(int index, float* total) const {
  if (!total) return;
  std::vector<double> sum(width_);
  for (int64_t piece = 0; piece < pieces_; ++piece) {
    const float* part = sums_.data + (piece * count_ + index) * stride;
    for (int i = 0; i < width_; ++i) sum[i] += part[i];
  }
  for (int i = 0; i < width_; ++i) total[i] += static_cast<float>(sum[i]);
}

}  // namespace vlfast::cpu
