// Loads and stores of one thread's pack of pixels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "grid.cuh"

namespace dualkern::cuda {
namespace {

struct AnyDtype {};  // looked up at run time: for masks and uncommon mixes

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(Bfloat16 value) {
  return __uint_as_float(uint32_t(value.bits) << 16);
}
__device__ inline float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }

__device__ inline void narrow(float& to, float value) { to = value; }
__device__ inline void narrow(Bfloat16& to, float value) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
}
__device__ inline void narrow(Float16& to, float value) {
  to.bits = __half_as_ushort(__float2half_rn(value));
}

template <class T>
__device__ __forceinline__ float load_one(const char* from, Dtype dtype) {
  if constexpr (!std::is_same_v<T, AnyDtype>)
    return widen(*reinterpret_cast<const T*>(from));
  else
    return dtype == kFloat32    ? load_one<float>(from, dtype)
           : dtype == kBfloat16 ? load_one<Bfloat16>(from, dtype)
           : dtype == kFloat16  ? load_one<Float16>(from, dtype)
                                : float(*from != 0);
}

template <class T>
__device__ __forceinline__ void store_one(char* to, Dtype dtype, float value) {
  if constexpr (!std::is_same_v<T, AnyDtype>)
    narrow(*reinterpret_cast<T*>(to), value);
  else if (dtype == kFloat32)
    store_one<float>(to, dtype, value);
  else if (dtype == kBfloat16)
    store_one<Bfloat16>(to, dtype, value);
  else
    store_one<Float16>(to, dtype, value);
}

// A dense pack is neighbouring pixels. Otherwise its pixels lie a row's worth of packs apart, so
// that neighbouring threads touch neighbouring pixels.
template <class Head, class Image, bool Dense>
struct Pack {
  static constexpr int kLanes = Dense ? kVectorBytes / sizeof(Image) : kStridedLanes;

  template <int S>
  using Stored =
      std::conditional_t<S == kMask, AnyDtype, std::conditional_t<has(kHeadSlots, S), Head, Image>>;

  // Moved as built-in vectors, which the compiler never splits.
  template <class T>
  using Word = std::conditional_t<sizeof(T) * kLanes == sizeof(uint4), uint4, uint2>;

  const Call& call;
  int64_t sample, d = 0, h = 0, w, lane_step;
  bool inside;

  __device__ Pack(const Call& call, const Grid& grid, int64_t sample, int64_t index)
      : call(call), sample(sample), inside(index < grid.packs_per_sample) {
    if (index >= grid.packs_per_row) {
      const int64_t row = index / grid.packs_per_row;
      index -= row * grid.packs_per_row;
      d = row / call.size[kHeight];
      h = row - d * call.size[kHeight];
    }
    w = Dense ? index * kLanes : index;
    lane_step = Dense ? 1 : grid.packs_per_row;
  }

  __device__ bool holds(int lane) const {
    return Dense || w + lane * lane_step < call.size[kWidth];
  }

  __device__ char* address(int slot, int64_t channel, int lane = 0) const {
    const int64_t* stride = call.operand[slot].stride;
    return call.operand[slot].data + sample * stride[kBatch] + d * stride[kDepth] +
           h * stride[kHeight] + w * stride[kWidth] + channel * stride[kChannel] +
           lane * (lane_step * stride[kWidth]);
  }

  // Lanes past the row's end read as zero.
  template <int S>
  __device__ __forceinline__ void load(float (&value)[kLanes][kSlots], int64_t channel) const {
    using T = Stored<S>;
    if constexpr (Dense && S != kMask) {
      const Word<T> word = *reinterpret_cast<const Word<T>*>(address(S, channel));
      T stored[kLanes];
      memcpy(stored, &word, sizeof word);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) value[i][S] = widen(stored[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        value[i][S] = holds(i) ? load_one<T>(address(S, channel, i), call.operand[S].dtype) : 0.0f;
    }
  }

  template <int S>
  __device__ __forceinline__ void store(float (&value)[kLanes][kSlots], int64_t channel) const {
    using T = Stored<S>;
    if constexpr (Dense) {
      T stored[kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) narrow(stored[i], value[i][S]);
      Word<T> word;
      memcpy(&word, stored, sizeof word);
      *reinterpret_cast<Word<T>*>(address(S, channel)) = word;
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        if (holds(i)) store_one<T>(address(S, channel, i), call.operand[S].dtype, value[i][S]);
    }
  }
};

}  // namespace
}  // namespace dualkern::cuda
