// Between interleaved channels (channels-last) and one dense row a channel, by register shuffles.
#pragma once

#include <utility>

#include "stage.h"

namespace dualkern {
namespace {

// Each 16-byte part of a register holds channels of one pixel, or after the shuffles pixels of
// one channel. Shuffles stay inside these parts, where every instruction set has them cheaply.
constexpr int kPartBytes = 16, kRegisterParts = kLanes > 4 ? 2 : 1;

template <class Word>
struct Transposer {
  static constexpr int kSide = kPartBytes / sizeof(Word), kPixels = kSide * kRegisterParts;
  typedef Word Register __attribute__((vector_size(kPartBytes * kRegisterParts)));

  template <int Half, size_t... I>
  static DK_INLINE Register zip(Register a, Register b, std::index_sequence<I...>) {
#define DK_SOURCES (I / kSide * kSide + Half * kSide / 2 + I % kSide / 2 + I % 2 * kPixels)...
#ifdef __clang__
    return __builtin_shufflevector(a, b, DK_SOURCES);
#else
    return __builtin_shuffle(a, b, Register{DK_SOURCES});
#endif
#undef DK_SOURCES
  }

  static DK_INLINE void transpose(Register (&block)[kSide]) {
    constexpr std::make_index_sequence<kPixels> words;
#pragma GCC unroll 3
    for (int round = 1; round < kSide; round *= 2) {
      Register next[kSide];
#pragma GCC unroll 4
      for (int i = 0; i < kSide / 2; ++i) {
        next[2 * i] = zip<0>(block[i], block[i + kSide / 2], words);
        next[2 * i + 1] = zip<1>(block[i], block[i + kSide / 2], words);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSide; ++i) block[i] = next[i];
    }
  }

  // Moves `Rows` channels of kPixels pixels. It touches kSide words of each pixel, in rising order.
  template <bool ToRows, int Rows>
  static DK_INLINE void move_block(char* pixels, int64_t stride, char* const* rows, int64_t at) {
    Register block[kSide] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) {
      if (ToRows)
        block[i] = read_parts(pixels + i * stride, kSide * stride);
      else if (i < Rows)
        block[i] = read<Register>(rows[i] + at);
    }
    transpose(block);
#pragma GCC unroll 16
    for (int i = 0; i < (ToRows ? Rows : kPixels); ++i) {
      if (ToRows)
        write(rows[i] + at, block[i]);
      else
        write_part(pixels + i * stride, block[i % kSide], i / kSide);
    }
  }

  template <bool ToRows, int Rows>
  static void move_blocks(char* pixels, int64_t stride, char* const* shared_rows, int64_t count) {
    char* rows[Rows];
    memcpy(rows, shared_rows, sizeof rows);
    for (int64_t next = 0; next < count; next += kPixels) {
      const int64_t first = next + kPixels <= count ? next : count - kPixels;
      move_block<ToRows, Rows>(pixels + first * stride, stride, rows, first * sizeof(Word));
    }
  }

  // With fewer than kSide channels a block runs over into the following pixels: a write is then
  // right only if pixels are contiguous, and the last few are moved word by word.
  template <bool ToRows>
  static void move(char* pixels, int64_t stride, char** rows, int channels, int64_t count) {
    constexpr int64_t kSize = sizeof(Word);
    const int64_t overrun = channels < kSide ? (kSide - channels) * kSize : 0;
    int64_t fast = count - (overrun + stride - 1) / stride;
    if (fast < kPixels) {
      fast = 0;
    } else if (channels >= kSide) {
      for (int next = 0; next < channels; next += kSide) {
        const int first = next + kSide <= channels ? next : channels - kSide;
        move_blocks<ToRows, kSide>(pixels + first * kSize, stride, rows + first, fast);
      }
    } else {
      (channels <= 3 ? move_blocks<ToRows, 3> : move_blocks<ToRows, kSide - 1>)(pixels, stride,
                                                                                rows, fast);
    }
    for (int64_t pixel = fast; pixel < count; ++pixel) {
      for (int c = 0; c < channels; ++c) {
        char *mixed = pixels + pixel * stride + c * kSize, *planar = rows[c] + pixel * kSize;
        write(ToRows ? planar : mixed, read<Word>(ToRows ? mixed : planar));
      }
    }
  }

#ifdef __AVX2__
  static DK_INLINE Register read_parts(const char* from, int64_t apart) {
    return Register(_mm256_set_m128i(read<__m128i>(from + apart), read<__m128i>(from)));
  }
  static DK_INLINE void write_part(char* to, Register value, int part) {
    write(to, part ? _mm256_extracti128_si256(__m256i(value), 1)
                   : _mm256_castsi256_si128(__m256i(value)));
  }
#else
  static DK_INLINE Register read_parts(const char* from, int64_t) { return read<Register>(from); }
  static DK_INLINE void write_part(char* to, Register value, int) { write(to, value); }
#endif
};

// `rows` has at least 7 entries; those past `channels` point at spare memory.
template <bool ToRows>
void transpose(Dtype dtype, char* pixels, int64_t stride, char** rows, int channels,
               int64_t count) {
  if (dtype == kFloat32)
    Transposer<uint32_t>::move<ToRows>(pixels, stride, rows, channels, count);
  else
    Transposer<uint16_t>::move<ToRows>(pixels, stride, rows, channels, count);
}

}  // namespace
}  // namespace dualkern
