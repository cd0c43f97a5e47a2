// What the stand-in CUDA headers need of the scheduler in runtime.cpp.
#pragma once

#include <cstddef>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Runs `kernel` once per thread of the grid. Throws if any thread fails.
void run(dim3 grid, dim3 block, std::size_t shared_bytes, const std::function<void()>& kernel);

// Ends the launch, from within a thread.
[[noreturn]] void fail(const char* reason);

int lane();
void sync_block();
void wait_until(const std::function<bool()>& ready);  // on what another warp does

// Waits until all 32 lanes arrive, then calls `operation` once with each lane's operands.
using WarpOperation = void (*)(void* const* operands);
void sync_warp(WarpOperation operation, void* operands);

void* shared_memory();
void check_shared_chunk(const void* address);  // 16 bytes, aligned and in bounds
void copy_async(void* shared, const void* global, bool real);
void commit_copies();
void wait_for_copies(int pending_groups);

}  // namespace emulator
