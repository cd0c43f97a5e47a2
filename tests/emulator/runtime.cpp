// Runs a grid block by block, with a block's threads as fibers on the calling thread.
//
// The order is chosen to expose a missing barrier: a lane runs until it must wait for its warp, a
// warp until it must wait for its block, and every other block takes both in reverse.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "emulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr std::size_t kStackBytes = 128 * 1024;
constexpr unsigned char kPoison = 0xff;  // a NaN in bf16 and in float32

enum class State { kReady, kAtWarp, kAtBlock, kWaiting, kDone };

struct Copy {
  void* target;
  const void* source;  // null for zeros
  int age;             // commits since it was issued
};

struct Thread {
  jmp_buf start, paused;
  std::unique_ptr<char[]> stack;
  bool started;
  State state;
  dim3 index;
  WarpOperation operation;
  void* operands;
  const std::function<bool()>* ready;
  std::vector<Copy> copies;
};

Thread threads[1024];
Thread* current;
jmp_buf scheduler;
const std::function<void()>* body;
const char* failure;
alignas(128) unsigned char shared[256 * 1024];
std::size_t shared_size;

void pause(State state) {
  current->state = state;
  if (!_setjmp(current->paused)) _longjmp(scheduler, 1);
}

void thread_main() {
  if (!_setjmp(current->start)) _longjmp(scheduler, 1);
  (*body)();
  if (!current->copies.empty()) fail("a thread ended with copies in flight");
  pause(State::kDone);
}

// ucontext only sets up each stack, once: it costs a system call a switch, and longjmp does not.
void make_stack(Thread& thread) {
  thread.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, thread_main, 0);
  current = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[noreturn]] void report(const char* reason) {
  throw std::runtime_error("emulated CUDA: " + std::string(reason) + " (block " +
                           std::to_string(blockIdx.x) + ", thread " +
                           std::to_string(current - threads) + ")");
}

void resume(Thread& thread) {
  current = &thread;
  threadIdx = thread.index;
  if (!_setjmp(scheduler)) _longjmp(thread.started ? thread.paused : thread.start, 1);
  current->started = true;
  if (failure) report(failure);
}

// Runs until every lane has ended, or waits for another warp.
void run_warp(Thread* lanes, int count, bool reverse) {
  while (true) {
    int waiting = 0;
    bool held = false;
    for (int i = 0; i < count; ++i) {
      Thread& thread = lanes[reverse ? count - 1 - i : i];
      if (thread.state == State::kReady) resume(thread);
      waiting += thread.state == State::kAtWarp;
      held |= thread.state == State::kWaiting;
    }
    if (!waiting || held) return;
    void* operands[32];
    for (int i = 0; i < count; ++i) {
      if (waiting < 32 || lanes[i].operation != lanes[0].operation) {
        report("not all 32 lanes reached the same warp operation");
      }
      operands[i] = lanes[i].operands;
      lanes[i].state = State::kReady;
    }
    lanes[0].operation(operands);
  }
}

// Readies the threads whose `wait_until` is over, and says whether there were any.
bool wake(int count) {
  bool woken = false, held = false;
  for (Thread* thread = threads; thread < threads + count; ++thread) {
    if (thread->state != State::kWaiting) continue;
    held = true;
    if ((*thread->ready)()) thread->state = State::kReady, woken = true;
  }
  if (held && !woken) report("the warps wait for each other");
  return woken;
}

void run_block(int count, bool reverse) {
  constexpr std::size_t kGuardBytes = 4096;
  std::memset(shared, kPoison, shared_size + kGuardBytes);
  for (int i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    if (!thread.stack) make_stack(thread);
    thread.started = false;
    thread.state = State::kReady;
    thread.index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    thread.copies.clear();
  }
  const int warps = (count + 31) / 32;
  for (int waiting = count; waiting;) {
    for (int i = 0; i < warps; ++i) {
      const int first = 32 * (reverse ? warps - 1 - i : i);
      run_warp(threads + first, std::min(32, count - first), reverse);
    }
    if (wake(count)) continue;
    waiting = 0;
    for (int i = 0; i < count; ++i) {
      if (threads[i].state != State::kAtBlock) continue;
      threads[i].state = State::kReady;
      ++waiting;
    }
    if (waiting && waiting < count) report("not every thread reached __syncthreads");
  }
  if (std::count(shared + shared_size, shared + shared_size + kGuardBytes, kPoison) !=
      kGuardBytes) {
    report("a write beyond the block's shared memory");
  }
}

}  // namespace

void run(dim3 grid, dim3 block, std::size_t shared_bytes, const std::function<void()>& kernel) {
  gridDim = grid;
  blockDim = block;
  shared_size = shared_bytes;
  body = &kernel;
  failure = nullptr;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) {
        blockIdx = {x, y, z};
        run_block(block.x * block.y * block.z, (x + y + z) % 2);
      }
    }
  }
}

void fail(const char* reason) {
  failure = reason;
  _longjmp(scheduler, 1);
}

int lane() { return (current - threads) % 32; }

void sync_block() { pause(State::kAtBlock); }

void wait_until(const std::function<bool()>& ready) {
  current->ready = &ready;
  if (!ready()) pause(State::kWaiting);
}

void sync_warp(WarpOperation operation, void* operands) {
  current->operation = operation;
  current->operands = operands;
  pause(State::kAtWarp);
}

void* shared_memory() { return shared; }

void check_shared_chunk(const void* address) {
  const auto offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared);
  if (offset >= shared_size || offset + 16 > shared_size) fail("an address outside shared memory");
  if (offset % 16) fail("a misaligned address in shared memory");
}

// A real copy may land at any moment before the wait, so until then its target holds poison.
void copy_async(void* target, const void* global, bool real) {
  check_shared_chunk(target);
  if (reinterpret_cast<uintptr_t>(global) % 16) fail("a misaligned copy from global memory");
  std::memset(target, kPoison, 16);
  current->copies.push_back({target, real ? global : nullptr, 0});
}

void commit_copies() {
  for (Copy& copy : current->copies) ++copy.age;
}

void wait_for_copies(int pending_groups) {
  static constexpr char kZeros[16] = {};
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && copy->age > pending_groups; ++copy) {
    std::memcpy(copy->target, copy->source ? copy->source : kZeros, 16);
  }
  current->copies.erase(current->copies.begin(), copy);
}

}  // namespace emulator

// Kernels are compiled with -fsanitize=alignment,bounds, whose checks call these.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::fail("a misaligned access");
}
extern "C" void __ubsan_handle_out_of_bounds(void*, void*) {
  emulator::fail("an index beyond its array");
}
