// The epilogues. With φ the normal density, and q the normal tail beyond |h|:
//
//   GELU(h) = max(h, 0) - |h| q,   GELU'(h) = q - |h| φ if h < 0, and otherwise 1 minus that
//
// q is Abramowitz and Stegun's 7.1.25, which is within 1.3e-5 and shares its exponential with φ.
// Only these two kernels read the slopes, so each thread's lie in the order of its registers.
#include "common/bf16.cuh"
#include "common/e4m3.cuh"
#include "feed_forward/feed_forward.cuh"
#include "feed_forward/product.cuh"
#include "sums/sums.cuh"

namespace vlfast::feed_forward {
namespace {

#ifdef VLFAST_HOPPER

constexpr int kFragments = kTile / 8;
constexpr int kEights = 2 * 64 / 8;  // of a thread's sums; eight of them span two fragments

struct Gelu {
  float value, slope;

  __device__ __forceinline__ explicit Gelu(float h) {
    const float size = fabsf(h), bell = fast_exp2(-0.7213475204f * h * h);
    const float t = fast_reciprocal(1 + 0.3326725f * size);
    const float ratio = t * (0.1740121f + t * (-0.0479399f + t * 0.3739278f));
    value = fmaxf(h, 0) - size * bell * ratio;
    const float below = bell * (ratio - 0.3989422804f * size);
    slope = h < 0 ? below : 1 - below;
  }
};

__device__ __forceinline__ int64_t slopes_at(const Place& place, int eight) {
  return (int64_t{place.tile} * kEights + eight) * kGroupThreads + place.warp * kWarpSize +
         place.lane;
}

struct Biases {
  uint32_t pairs[kFragments];

  __device__ __forceinline__ Biases(const uint32_t* bias, const Place& place) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      pairs[i] = __ldg(bias + place.column / 2 + 4 * i + place.lane % 4);
    }
  }
};

// Stores a tile in bf16. `make(half, eight, words)` packs the results of eight sums.
template <class Make>
__device__ __forceinline__ void store_tile(const Place& place, const TensorMap& out, Make make) {
  const int row = place.lane % 16;
#pragma unroll
  for (int box = 0; box < 4; ++box) {
    const uint32_t staged = place.boxes + box % kOutBoxes * kOutBytes;
    uint32_t words[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) make(box / 2, box % 2 * 4 + i, words[i]);
    wait_for_stores<kOutBoxes - 1>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int piece = (2 * i + place.lane / 16) ^ row % 8;
      store_matrices(staged + row * kBoxBytes + 16 * piece, words[i]);
    }
    store_box(out, place.first_row(box / 2), 2 * place.column + box % 2 * kBoxBytes, staged,
              place.lane);
  }
}

// Halves the columns that a lane holds, and adds those of the lane `kCount` away to the rest.
template <int kCount>
__device__ __forceinline__ void fold(float (&columns)[32], int lane) {
  const bool upper = lane & kCount;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float low = columns[i], high = columns[i + kCount];
    columns[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kCount);
  }
}

#endif

template <bool kSave>
struct Forward {
  static constexpr bool kE4m3 = false, kTransposed = false;
  const uint32_t* bias;
  uint4* slopes;

#ifdef VLFAST_HOPPER
  __device__ __forceinline__ Biases fetch(const Place& place) const { return {bias, place}; }

  __device__ __forceinline__ void finish(const float (&sums)[2][64], const Biases& biases,
                                         const Place& place, const TensorMap& out) const {
    store_tile(place, out, [&](int half, int eight, uint32_t (&words)[4]) {
      uint32_t saved[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 offset = unpack_bf16(biases.pairs[2 * eight + i / 2]);
        const float* pair = &sums[half][8 * eight + 2 * i];
        const Gelu first(pair[0] + offset.x), second(pair[1] + offset.y);
        words[i] = pack_bf16(first.value, second.value);
        saved[i] = pack_half(first.slope, second.slope);
      }
      if constexpr (kSave) {
        __stcs(slopes + slopes_at(place, 8 * half + eight),
               make_uint4(saved[0], saved[1], saved[2], saved[3]));
      }
    });
  }
#endif
};

struct ForwardE4m3 {
  static constexpr bool kE4m3 = true, kTransposed = false;
  const uint32_t* bias;
  const float* scale;

#ifdef VLFAST_HOPPER
  __device__ __forceinline__ Biases fetch(const Place& place) const { return {bias, place}; }

  __device__ __forceinline__ void finish(const float (&sums)[2][64], const Biases& biases,
                                         const Place& place, const TensorMap& out) const {
    const float factor = __ldg(scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t staged = place.boxes + half * kOutBytes;
      wait_for_stores<kOutBoxes - 1>();
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        const int fragment = i / 2, row = place.lane / 4 + i % 2 * 8;
        const float2 offset = unpack_bf16(biases.pairs[fragment]);
        const Gelu first(sums[half][2 * i] * factor + offset.x);
        const Gelu second(sums[half][2 * i + 1] * factor + offset.y);
        const int byte = 16 * (fragment / 2 ^ row % 8) + fragment % 2 * 8 + place.lane % 4 * 2;
        store_two_bytes(staged + row * kBoxBytes + byte, pack_e4m3(first.value, second.value));
      }
      store_box(out, place.first_row(half), place.column, staged, place.lane);
    }
  }
#endif
};

struct Backward {
  static constexpr bool kE4m3 = false, kTransposed = true;
  const uint4* slopes;
  float* partials;
  int inner;

#ifdef VLFAST_HOPPER
  struct Slopes {
    uint4 eights[kEights];
  };

  __device__ __forceinline__ Slopes fetch(const Place& place) const {
    Slopes fetched;
#pragma unroll
    for (int i = 0; i < kEights; ++i) fetched.eights[i] = __ldcs(slopes + slopes_at(place, i));
    return fetched;
  }

  __device__ __forceinline__ void finish(const float (&sums)[2][64], const Slopes& fetched,
                                         const Place& place, const TensorMap& out) const {
    float columns[2 * kFragments];
    store_tile(place, out, [&](int half, int eight, uint32_t (&words)[4]) {
      const uint4 packed = fetched.eights[8 * half + eight];
      const uint32_t pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 slope = unpack_half(pairs[i]);
        const float* pair = &sums[half][8 * eight + 2 * i];
        const float first = pair[0] * slope.x, second = pair[1] * slope.y;
        words[i] = pack_bf16(first, second);
        float* column = &columns[4 * eight + i / 2 * 2];
        const bool starts = !half && i % 2 == 0;
        column[0] = starts ? first : column[0] + first;
        column[1] = starts ? second : column[1] + second;
      }
    });
    // That leaves the lanes 4g to 4g + 3 with the sums of fragments 2g and 2g + 1.
    fold<16>(columns, place.lane), fold<8>(columns, place.lane), fold<4>(columns, place.lane);
    float* target = partials + (int64_t{place.row} / kTile * kGroupWarps + place.warp) * inner +
                    place.column + place.lane / 4 * 16 + place.lane % 4 * 2;
    *reinterpret_cast<float2*>(target) = make_float2(columns[0], columns[1]);
    *reinterpret_cast<float2*>(target + 8) = make_float2(columns[2], columns[3]);
  }
#endif
};

}  // namespace

// The stand-in for other targets has no launch bounds.
bool available() { return has_bounds(&product_kernel<Backward>, kThreads); }

void forward(Address x, Address weight, Address bias, Address out, Address slopes, int64_t rows,
             int inner, int width, Stream stream) {
  const auto run = [&](auto epilogue) {
    run_product("feed_forward", x, weight, out, rows, inner, width, epilogue, stream);
  };
  const auto* pairs = pointer<const uint32_t>(bias);
  slopes ? run(Forward<true>{pairs, pointer<uint4>(slopes)}) : run(Forward<false>{pairs, nullptr});
}

void forward_e4m3(Address x, Address weight, Address scale, Address bias, Address out, int64_t rows,
                  int inner, int width, Stream stream) {
  const ForwardE4m3 epilogue = {pointer<const uint32_t>(bias), pointer<const float>(scale)};
  run_product("feed_forward", x, weight, out, rows, inner, width, epilogue, stream);
}

void backward(Address grad, Address weight, Address slopes, Address out, Address bias_sum,
              Address partials, int64_t rows, int inner, int width, Stream stream) {
  const Backward epilogue = {pointer<const uint4>(slopes), pointer<float>(partials), inner};
  run_product("feed_forward backward", grad, weight, out, rows, inner, width, epilogue, stream);
  const auto parts = static_cast<int>(ceil_div<int64_t>(rows, kTile) * kGroupWarps);
  add_partial_sums(partials, parts, inner, {bias_sum}, stream);
}

}  // namespace vlfast::feed_forward
