// Vector helpers for runs of any length.
#pragma once

#include <algorithm>
#include <utility>

#include "../cpu/vector.h"
#include "layers.h"

#define DK_ALWAYS __attribute__((always_inline))  // for a lambda that constants specialise
#define DK_UNROLL _Pragma("GCC unroll 36")

namespace dualkern::layers {
namespace {

DK_INLINE int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
DK_INLINE int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }
DK_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
DK_INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
DK_INLINE Vec splat(float value) { return value - Vec{}; }

inline int64_t channels_of(const std::vector<Part>& parts) {
  int64_t channels = 0;
  for (const Part& part : parts) channels += part.channels;
  return channels;
}

template <int... Lane>
DK_INLINE Bits lane_numbers(std::integer_sequence<int, Lane...>) {
  return Bits{Lane...};
}

DK_INLINE auto first_lanes(int64_t count) {
  return lane_numbers(std::make_integer_sequence<int, kLanes>{}) < uint32_t(lesser(count, kLanes));
}

// Reads `count` values, or a vector of them if that is fewer. The other lanes are zero.
template <class T>
DK_INLINE Vec load_some(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(first_lanes(count)));
#endif
  T some[kLanes] = {};
  memcpy(some, from, count * sizeof(T));
  return load(some);
}

template <class T>
DK_INLINE void store_some(T* to, Vec value, int64_t count) {
  if constexpr (sizeof(T) == 4) {
    if (__builtin_expect(count >= kLanes, 1)) return write(to, value);
#if defined(__AVX512F__)
    return _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#endif
  }
  T some[kPack];
  store(some, value, value);
  if (count >= kLanes)
    memcpy(to, some, kLanes * sizeof(T));
  else
    memcpy(to, some, count * sizeof(T));
}

DK_INLINE Vec sigmoid(Vec z) {
  return open_gate(gate_odds(z, [](Vec x) { return bounded_exp(x); }), false).r;
}

template <int Step, int... Lane>
DK_INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Vec low = __builtin_shufflevector(a, b, (Lane & Step ? kLanes + Lane - Step : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & Step ? kLanes + Lane : Lane + Step)...);
  a = low;
}

template <int Step = kLanes / 2>
DK_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  DK_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (!(row & Step))
      swap_blocks<Step>(rows[row], rows[row | Step], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (Step > 1) transpose_square<Step / 2>(rows);
}

// Calls put(column, vector) for each column of up to kLanes rows. Lanes past the rows are zero.
template <class Put>
DK_INLINE void each_column(const float* from, int64_t pitch, int64_t rows, int64_t columns,
                           Put&& put) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    Vec square[kLanes];
    const int64_t left = columns - column;
    if (rows >= kLanes && left >= kLanes) {
      DK_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * pitch + column);
      transpose_square(square);
      DK_UNROLL for (int i = 0; i < kLanes; ++i) put(column + i, square[i]);
    } else {
      for (int i = 0; i < kLanes; ++i)
        square[i] = i < rows ? load_some(from + i * pitch + column, left) : Vec{};
      transpose_square(square);
      for (int i = 0; i < lesser(left, kLanes); ++i) put(column + i, square[i]);
    }
  }
}

}  // namespace
}  // namespace dualkern::layers
