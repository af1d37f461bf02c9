// Lines that are strided, short or of an uncommon dtype pass through a dense buffer in cache.
#pragma once

#include "line.h"

namespace dualkern {
namespace {

constexpr int kBufferElements = 4096;

// The padding keeps neighbouring buffers from lying a multiple of 4 KiB apart, which is slow.
struct alignas(64) Buffer {
  char bytes[kBufferElements * sizeof(float) + 192];
};

DK_INLINE int64_t whole_packs(int64_t count) { return (count + kPack - 1) / kPack * kPack; }

template <class Word>
void copy_words(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t count) {
  if (!from_stride && to_stride == sizeof(Word)) {  // an expanded operand
    const Word word = read<Word>(from);
    for (int64_t i = 0; i < count; ++i) write(to + i * sizeof(Word), word);
    return;
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) write(to + i * to_stride, read<Word>(from + i * from_stride));
}

inline void copy_strided(Dtype dtype, char* to, int64_t to_stride, const char* from,
                         int64_t from_stride, int64_t count) {
  const int64_t size = size_of(dtype);
  if (to_stride == size && from_stride == size)
    memcpy(to, from, count * size);
  else if (size == 4)
    copy_words<uint32_t>(to, to_stride, from, from_stride, count);
  else if (size == 2)
    copy_words<uint16_t>(to, to_stride, from, from_stride, count);
  else
    copy_words<uint8_t>(to, to_stride, from, from_stride, count);
}

template <class To, class From>
void convert(Buffer& to, const Buffer& from, int64_t count) {
  const From* source = reinterpret_cast<const From*>(from.bytes);
  for (int64_t i = 0; i < count; i += kPack)
    store(reinterpret_cast<To*>(to.bytes) + i, load(source + i), load(source + i + kLanes));
}

// Fills whole packs of `to`, padding with zeros. `wanted` is `dtype` or float32.
inline void gather(Buffer& to, Dtype wanted, const char* from, Dtype dtype, int64_t stride,
                   int64_t count) {
  Buffer raw;
  char* dense = wanted == dtype ? to.bytes : raw.bytes;
  const int64_t size = size_of(dtype), padded = whole_packs(count);
  if (padded > count) memset(dense + count * size, 0, (padded - count) * size);
  copy_strided(dtype, dense, size, from, stride, count);
  if (wanted == dtype) return;
  if (dtype == kBfloat16)
    convert<float, Bfloat16>(to, raw, count);
  else if (dtype == kFloat16)
    convert<float, Float16>(to, raw, count);
  else
    for (int64_t i = 0; i < padded; ++i) write(to.bytes + 4 * i, float(raw.bytes[i] != 0));
}

inline void scatter(char* to, Dtype dtype, int64_t stride, const Buffer& from, Dtype held,
                    int64_t count) {
  Buffer raw;
  if (held != dtype)
    (dtype == kBfloat16 ? convert<Bfloat16, float> : convert<Float16, float>)(raw, from, count);
  copy_strided(dtype, to, stride, held == dtype ? from.bytes : raw.bytes, size_of(dtype), count);
}

}  // namespace
}  // namespace dualkern
