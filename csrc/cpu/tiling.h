// How a call is cut up on a CPU, and how each operand reaches the inner loops. None of this
// depends on the number of threads, so neither do the sums.
#pragma once

#include "stage.h"

namespace dualkern {
namespace {

constexpr int64_t kChunkElements = 8192, kTileElements = 32768, kWideChannels = 64;
constexpr int64_t kCachedElements = 1 << 20;

DK_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
DK_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
DK_INLINE int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

// The dtype in which the inner loops see a slot.
DK_INLINE Dtype held_dtype(const Call& call, int slot) {
  return slot == kMask ? kFloat32 : has(kHeadSlots, slot) ? call.head_dtype : call.image_dtype;
}

struct Tiling {
  Axis along;  // the axis that vector lanes follow
  int64_t pixels, tiles_per_row, tiles_per_sample, tiles_per_chunk, chunks_per_sample;

  unsigned transposed = 0;  // slots whose few, interleaved channels are moved a tile at a time
  unsigned packed = 0;      // of those, the two that are moved together with the x̂ slot before them
  unsigned staged = 0;      // other slots that cannot be used where they lie

  int64_t elements = 1;
  bool prefetches;  // which costs more than it gains on a call that fits the cache

  explicit Tiling(const Call& call) {
    const int64_t channels = call.size[kChannel], width = call.size[kWidth];
    along = call.channels_inner && channels >= kWideChannels ? kChannel : kWidth;
    for (int64_t size : call.size) elements *= size;
    prefetches = along == kWidth && elements > kCachedElements;
    if (channels < kWideChannels) find_transposed(call);
    for (int slot = 0; slot < kSlots; ++slot) {
      const Dtype dtype = call.operand[slot].dtype;
      if (dtype != held_dtype(call, slot) || lane_stride(call, slot) != size_of(dtype))
        staged |= 1u << slot;
    }
    // A transposed tile has to fit its slot's buffer, and is best kept in the first cache.
    const int64_t budget = !transposed ? kTileElements : channels <= 8 ? kMaxLine : kBufferElements;
    for (pixels = kMaxLine; pixels > 64 && pixels * channels > budget;) pixels /= 2;
    // With no gates to keep and nothing to stage, no buffer limits a line.
    if (!has(call.present, kGate) && !(staged & call.present) && along == kWidth &&
        width % kPack == 0)
      pixels = kChunkElements / 2;
    tiles_per_row = parts(width, pixels);
    tiles_per_sample = tiles_per_row * call.size[kDepth] * call.size[kHeight];
    tiles_per_chunk = parts(kChunkElements, smaller(pixels, width) * channels);
    chunks_per_sample = parts(tiles_per_sample, tiles_per_chunk);
  }

  int64_t lane_stride(const Call& call, int slot) const {
    return call.operand[slot].stride[has(kSet<kGate, kGradGate>, slot) ? kWidth : along];
  }

 private:
  void find_transposed(const Call& call) {
    const int64_t channels = call.size[kChannel];
    for (int slot = 0; slot < kSlots; ++slot) {
      const Operand& operand = call.operand[slot];
      const int64_t size = size_of(operand.dtype);
      if (!has(call.present & ~packed & ~kSet<kGate, kGradGate>, slot) ||
          operand.dtype != held_dtype(call, slot) ||
          (channels > 1 && operand.stride[kChannel] != size))
        continue;
      const bool heads = has(kSet<kX0Head, kGradX0Head>, slot) && leads_packed_heads(call, slot);
      const int64_t count = heads ? 2 * channels + 1 : channels;
      if (count == 1 || operand.stride[kWidth] != count * size) continue;
      transposed |= (heads ? 7u : 1u) << slot;
      packed |= (heads ? 6u : 0u) << slot;
    }
  }

  static bool leads_packed_heads(const Call& call, int slot) {
    const Operand& first = call.operand[slot];
    for (int head = 1; head <= 2; ++head) {
      const Operand& other = call.operand[slot + head];
      if (other.dtype != first.dtype || memcmp(other.stride, first.stride, sizeof first.stride) ||
          other.data != first.data + head * call.size[kChannel] * size_of(first.dtype))
        return false;
    }
    return true;
  }
};

}  // namespace
}  // namespace dualkern
