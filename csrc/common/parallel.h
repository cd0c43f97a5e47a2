// Runs a loop on several threads, each with the widest vectors that the processor has.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <system_error>
#include <thread>

#include "common/inline.h"

namespace vlfast {

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(const Body& body, int64_t begin,
                                                           int64_t end) {
  body(begin, end);
}
#endif

// Not target_clones, which needs glibc's ifunc and which clang refuses on templates.
template <class Body>
void run_vectorised(const Body& body, int64_t begin, int64_t end) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return run_avx2(body, begin, end);
  }
#endif
  body(begin, end);
}

// Calls body(begin, end), which must not throw, on pieces of [0, count) that hold `grain` items,
// the last one fewer. The pieces do not depend on `threads`, so neither do the results. A piece
// should take about 20 us.
//
// The caller waits for the pieces, not for the threads: on a busy machine a new thread may not
// start for milliseconds. One that starts late finds no piece left, and never touches `body`.
template <class Body>
void parallel_for(int64_t count, int64_t grain, int threads, const Body& body) {
  constexpr int64_t kPiecesPerThread = 8;  // fewer do not repay starting a thread
  grain = std::max<int64_t>(grain, 1);
  struct Progress {
    std::atomic<int64_t> taken{0}, done{0};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [count, grain, progress, task = &body]() noexcept {
    for (int64_t begin; (begin = progress->taken.fetch_add(grain)) < count;) {
      run_vectorised(*task, begin, std::min(begin + grain, count));
      progress->done += grain;
    }
  };
  const int64_t workers = std::min<int64_t>(threads, count / grain / kPiecesPerThread);
  try {
    for (int64_t i = 1; i < workers; ++i) std::thread(work).detach();
  } catch (const std::system_error&) {  // at the limit on threads, those started do all the work
  }
  work();
  while (progress->done < count) std::this_thread::yield();
}

}  // namespace vlfast
