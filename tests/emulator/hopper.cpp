// The tensor copy engine, its barriers, and wgmma. Operands are found as CUTLASS's canonical
// layouts say, in mma_traits_sm90_gmma.hpp, and not by the kernels' own formulas.
//
// A load lands at once, while a store or a product happens only when it is waited for. So shared
// memory that is reused too early gives wrong values.
#include "feed_forward/hopper.cuh"

#include <array>
#include <deque>

namespace vlfast::hopper {
namespace {

constexpr uint32_t kSharedStart = 1024 - 128;  // not aligned for a box, as nothing promises it

unsigned char* at(uint32_t address) {
  auto* byte = static_cast<unsigned char*>(emulator::shared_memory()) + address - kSharedStart;
  emulator::check_shared_chunk(byte - address % 16);
  return byte;
}

uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

struct Barrier {
  int arrivals, awaited, bytes, phase;

  void change(int arrived, int expected) {
    awaited -= arrived, bytes += expected;
    if (awaited < 0) emulator::fail("too many arrivals at a barrier");
    if (!awaited && !bytes) awaited = arrivals, ++phase;
  }
};

struct Store {
  TensorMap map;
  int row, byte;
  uint32_t source;
};

struct Product {
  float* sums;
  uint64_t a, b;
  bool add, e4m3, transposed;
  int age;  // commits since it was started
};

std::map<uint32_t, Barrier> barriers;
std::array<Barrier, 16> turns;
std::array<std::deque<Store>, 1024> stores;
std::array<std::deque<Product>, 1024> products;

// Calls copy(in shared memory, in the matrix or null) for each 16 bytes of a box.
template <class Copy>
void each_piece(const TensorMap& map, int row, int byte, uint32_t box, Copy copy) {
  if (box % 1024) emulator::fail("a box that is not aligned to its swizzle");
  for (uint32_t offset = 0; offset < map.box_rows * kBoxBytes; offset += 16) {
    const int64_t y = row + offset / kBoxBytes, x = byte + offset % kBoxBytes;
    const bool inside = y < map.rows && x < map.row_bytes;
    copy(at(swizzled(box + offset)), inside ? map.matrix + y * map.row_bytes + x : nullptr);
  }
}

float element(uint64_t operand, int row, int k, bool e4m3, bool transposed) {
  if (operand >> 62 != 1) emulator::fail("an operand that is not swizzled by 128 bytes");
  const auto field = [&](int bit) { return static_cast<uint32_t>(operand >> bit & 0x3fff) * 16; };
  const uint32_t leading = field(16), stride = field(32);
  const uint32_t offset = transposed
                              ? row % 64 * 2 + row / 64 * leading + k % 8 * 128 + k / 8 * stride
                              : row % 8 * 128 + row / 8 * stride + k * (e4m3 ? 1 : 2);
  const unsigned char* bytes = at(swizzled(field(0) + offset));
  if (!e4m3) return __uint_as_float(bytes[0] << 16 | uint32_t{bytes[1]} << 24);
  if ((*bytes & 0x7f) == 0x7f) return NAN;
  return __uint_as_float((*bytes & 0x80u) << 24 | (*bytes & 0x7f) << 20) * 0x1p120f;
}

// The lanes share the reading of the operands, and each then adds up its own sums.
void run(const Product& product) {
  static float a[16][32], b[128][32];
  const int lane = emulator::lane(), depth = product.e4m3 ? 32 : 16;
  for (int k = 0; k < depth; ++k) {
    const int row = threadIdx.x / 32 % 4 * 16 + lane % 16;
    a[lane % 16][k] = element(product.a, row, k, product.e4m3, false);
    for (int n = lane; n < 128; n += 32) {
      b[n][k] = element(product.b, n, k, product.e4m3, product.transposed);
    }
  }
  __syncwarp();
  for (int i = 0; i < 64; ++i) {
    const int m = lane / 4 + i / 2 % 2 * 8, n = lane % 4 * 2 + i % 2 + i / 4 * 8;
    float sum = product.add ? product.sums[i] : 0;
    for (int k = 0; k < depth; ++k) sum += a[m][k] * b[n][k];
    product.sums[i] = sum;
  }
  __syncwarp();
}

uint32_t to_half(float value) {
  const uint32_t bits = __float_as_uint(fabsf(value) * 0x1p-112f);
  return (bits + 0xfff + (bits >> 13 & 1)) >> 13 & 0x7fff | std::signbit(value) << 15;
}

float from_half(uint32_t bits) {
  if ((bits & 0x7c00) == 0x7c00) return NAN;
  return __uint_as_float((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

}  // namespace

TensorMap tensor_map(Address matrix, int64_t rows, int64_t row_bytes, uint32_t box_rows) {
  if (matrix % 16 || row_bytes % 16 || !rows || box_rows > 256) {
    throw std::runtime_error("emulated CUDA: a matrix that TMA cannot take");
  }
  return {pointer<unsigned char>(matrix), rows, row_bytes, box_rows};
}

uint32_t shared_address(const void* shared) {
  return static_cast<const char*>(shared) - static_cast<char*>(emulator::shared_memory()) +
         kSharedStart;
}

void init_barrier(uint32_t barrier, int arrivals) {
  std::memset(at(barrier), 0, 8);
  barriers[barrier] = {arrivals, arrivals, 0, 0};
  turns.fill({256, 256, 0, 0});
}

void arrive_expecting(uint32_t barrier, int bytes) { barriers.at(barrier).change(1, bytes); }

void arrive_in(uint32_t barrier, int) { barriers.at(barrier).change(1, 0); }

void wait_for_phase(uint32_t barrier, int parity) {
  emulator::wait_until([&] { return barriers.at(barrier).phase % 2 != parity; });
}

void give_turn(int name) { turns[name].change(1, 0); }

void wait_for_turn(int name) {
  const int phase = turns[name].phase;
  give_turn(name);
  emulator::wait_until([&] { return turns[name].phase > phase; });
}

void copy_box_in(uint32_t target, const TensorMap& map, int row, int byte, uint32_t barrier) {
  each_piece(map, row, byte, target, [](void* shared, const void* global) {
    global ? std::memcpy(shared, global, 16) : std::memset(shared, 0, 16);
  });
  barriers.at(barrier).change(0, -static_cast<int>(map.box_rows) * kBoxBytes);
}

void store_box(const TensorMap& map, int row, int byte, uint32_t source, int lane) {
  __syncwarp();
  if (!lane) stores[threadIdx.x].push_back({map, row, byte, source});
}

void finish_stores(int pending) {
  for (auto& mine = stores[threadIdx.x]; static_cast<int>(mine.size()) > pending;) {
    const Store& store = mine.front();
    each_piece(store.map, store.row, store.byte, store.source, [](void* shared, void* global) {
      if (global) std::memcpy(global, shared, 16);
    });
    mine.pop_front();
  }
  __syncwarp();
}

void store_matrices(uint32_t row, const uint32_t (&words)[4]) {
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    std::memcpy(at(__shfl_sync(~0u, row, 8 * i + lane / 4) + lane % 4 * 4), &words[i], 4);
  }
}

void store_two_bytes(uint32_t target, uint16_t bytes) { std::memcpy(at(target), &bytes, 2); }

void start_product(float* sums, uint64_t a, uint64_t b, bool add, bool e4m3, bool transposed) {
  products[threadIdx.x].push_back({sums, a, b, add, e4m3, transposed, 0});
}

void commit_products() {
  for (Product& product : products[threadIdx.x]) ++product.age;
}

void finish_products(int pending) {
  __syncwarp();
  for (auto& mine = products[threadIdx.x]; !mine.empty() && mine.front().age > pending;) {
    run(mine.front());
    mine.pop_front();
  }
}

uint32_t pack_half(float first, float second) { return to_half(first) | to_half(second) << 16; }

float2 unpack_half(uint32_t pair) { return {from_half(pair), from_half(pair >> 16)}; }

}  // namespace vlfast::hopper
