// The vector of the instruction set that this file is compiled for, and its loads and stores.
#pragma once

#include <string.h>

#include "../formulas/common.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace dualkern {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// Kernels work a pack at a time: two vectors, so that 16-bit results fill a register.
constexpr int kParts = 2, kPack = kParts * kLanes;

template <class T>
DK_INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
DK_INLINE void write(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

DK_INLINE Bits read_widened(const void* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(read<__m256i>(from)));
#else
  return __builtin_convertvector(read<Halves>(from), Bits);
#endif
}

DK_INLINE void write_narrowed(void* to, Bits first, Bits second) {
  write(to, __builtin_convertvector(first, Halves));
  write(static_cast<Halves*>(to) + 1, __builtin_convertvector(second, Halves));
}

DK_INLINE Vec load(const float* from) { return read<Vec>(from); }

DK_INLINE Vec load(const Bfloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Widens and shifts in one shuffle: byte 0x80 selects zero.
  const Bits kPlaces = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(from));
  return Vec(_mm256_shuffle_epi8(twice, __m256i(kPlaces)));
#else
  return Vec(read_widened(from) << 16);
#endif
}

DK_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = read_widened(from), size = half & 0x7fff;
  const Bits normal = (size << 13) + (112 << 23);
  const Bits subnormal = Bits(Vec(size + Bits(Vec{} + 0.5f)) - 0.5f);
  const Bits finite = size < 0x0400 ? subnormal : normal;
  return Vec((size >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

DK_INLINE void store(float* to, Vec first, Vec second) {
  write(to, first);
  write(to + kLanes, second);
}

DK_INLINE void store(Bfloat16* to, Vec first, Vec second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Rounds all 16 values at once, on their high and low halves.
  typedef uint16_t Words __attribute__((vector_size(32)));
  const __m256i split = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i a = _mm256_shuffle_epi8(__m256i(first), split);
  const __m256i b = _mm256_shuffle_epi8(__m256i(second), split);
  const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
  const __m256i carry =
      _mm256_srli_epi16(_mm256_avg_epu16(low, __m256i((Words(high) & 1) | 0x7ffe)), 15);
  // Saturating keeps a NaN one: computed NaNs are quiet, so they show in the high half.
  const __m256i rounded =
      _mm256_min_epu16(_mm256_adds_epu16(high, carry), __m256i(Words(high) | 0x7fff));
  write(to, _mm256_permute4x64_epi64(rounded, 0xd8));
#else
  const auto nearest_even = [](Vec value) {
    const Bits bits = Bits(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (rounded | Bits(value != value)) >> 16;  // rounding could carry a NaN into a number
  };
  write_narrowed(to, nearest_even(first), nearest_even(second));
#endif
}

DK_INLINE void store(Float16* to, Vec first, Vec second) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
  write(to + kLanes, _mm512_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
  write(to + kLanes, _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  write(to, vcombine_f16(vcvt_f16_f32(first), vcvt_f16_f32(second)));
#else
  const auto nearest_even = [](Vec value) {
    const Bits size = Bits(value) & 0x7fffffff;
    const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Floats near 0.5 are spaced as float16's subnormals are, so the addition rounds.
    const Bits subnormal = Bits(Vec(size) + 0.5f) - Bits(Vec{} + 0.5f);
    const Bits finite = Vec(size) < 0x1p-14f ? subnormal : normal;
    const Bits beyond = 0x7c00 | (Bits(value != value) & 0x0200);
    return (Vec(size) < 65536.0f ? finite : beyond) | (Bits(value) >> 16 & 0x8000);
  };
  write_narrowed(to, nearest_even(first), nearest_even(second));
#endif
}

DK_INLINE double sum_lanes(Vec value) {
  double sum = 0.0;
  for (int lane = 0; lane < kLanes; ++lane) sum += value[lane];
  return sum;
}

// e^x for |x| ≤ 87 or NaN, to about two parts in 10⁷. The series is a minimax fit.
DK_INLINE Vec bounded_exp(Vec x) {
  // Adding this leaves the nearest integer, plus float32's exponent bias, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  const Vec shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const Vec rest = x - power * kLn2High - power * kLn2Low, rest2 = rest * rest;
  const Vec low = 0.499992316f + rest * 0.166671146f, high = 0.0418901465f + rest * 0.00831252135f;
  return ((1.0f + rest) + rest2 * (low + rest2 * high)) * Vec(Bits(shifted) << 23);
}

}  // namespace
}  // namespace dualkern
