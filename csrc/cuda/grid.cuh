// How a call is cut into blocks. A thread takes packs of pixels from one row of one sample.
#pragma once

#include "../formulas/common.h"
#include "launch.cuh"

namespace dualkern::cuda {
namespace {

constexpr int kVectorBytes = 16, kStridedLanes = 4;
constexpr int64_t kWideChannels = 8, kBlocksPerProcessor = 32, kMaxRounds = 8;

struct Grid {
  bool dense;      // a pack is one aligned vector load from every operand
  int team_shift;  // 2^team_shift threads share a pack's channels, where those are innermost
  int64_t packs_per_row, packs_per_sample, packs_per_block, blocks_per_sample;
};

inline bool loads_as_vectors(const Call& call, int lanes) {
  if (call.uncommon_dtypes || call.size[kWidth] % lanes) return false;
  for (int slot = 0; slot < kSlots; ++slot) {
    if (slot == kMask || !has(call.present, slot)) continue;
    const Operand& operand = call.operand[slot];
    const int64_t size = size_of(operand.dtype);
    uintptr_t offsets = reinterpret_cast<uintptr_t>(operand.data);
    for (int axis = 0; axis < kWidth; ++axis) offsets |= operand.stride[axis];
    if (operand.stride[kWidth] != size || offsets % (size * lanes)) return false;
  }
  return true;
}

inline Grid grid_of(const Call& call, int device) {
  const auto parts = [](int64_t whole, int64_t part) { return (whole + part - 1) / part; };
  const int dense_lanes = kVectorBytes / size_of(call.image_dtype);
  Grid grid = {};
  grid.dense = loads_as_vectors(call, dense_lanes);
  if (call.channels_inner && call.size[kChannel] >= kWideChannels)
    while ((1 << grid.team_shift) < kWarp && (1 << grid.team_shift) < call.size[kChannel])
      ++grid.team_shift;
  grid.packs_per_row = parts(call.size[kWidth], grid.dense ? dense_lanes : kStridedLanes);
  grid.packs_per_sample = grid.packs_per_row * call.size[kDepth] * call.size[kHeight];

  // Large calls give a block several rounds, to spread the cost of its coefficients and sums.
  int processors;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  const int64_t teams = kThreads >> grid.team_shift;
  const int64_t rounds = parts(parts(grid.packs_per_sample, teams) * call.size[kBatch],
                               processors * kBlocksPerProcessor);
  grid.packs_per_block = teams * (rounds < kMaxRounds ? rounds : kMaxRounds);
  grid.blocks_per_sample = parts(grid.packs_per_sample, grid.packs_per_block);
  return grid;
}

}  // namespace
}  // namespace dualkern::cuda
