// The pass over memory on a GPU. Sums use no atomics: each block writes its share, and a second
// kernel adds the shares in a fixed order.
#pragma once

#include "../formulas/row.h"
#include "access.cuh"

namespace dualkern::cuda {
namespace {

// Every thread of the warp must call this; each gets the sum over its team.
template <class T>
__device__ __forceinline__ T team_sum(T value, int team) {
  for (int distance = team / 2; distance; distance /= 2)
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}

// Leaves the block's sums in thread 0's `total`.
template <class T>
__device__ __forceinline__ void block_sum(const T* own, double* total) {
  __shared__ T of_warp[kThreads / kWarp][kTerms];
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    const T sum = team_sum(own[term], kWarp);
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][term] = sum;
  }
  __syncthreads();
  if (threadIdx.x) return;
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    total[term] = 0.0;
    for (int warp = 0; warp < kThreads / kWarp; ++warp) total[term] += of_warp[warp][term];
  }
}

template <class Formula, class Pack>
__device__ __forceinline__ void visit(const Formula& formula, const Pack& pack, int team,
                                      float* sums) {
  constexpr int kLanes = Pack::kLanes;
  const Call& call = pack.call;
  const unsigned read = slots_to_read(call, formula.row) | ~Formula::kOptional;
  const unsigned written = call.present | ~Formula::kOptional;
  const int member = threadIdx.x & (team - 1);
  float value[kLanes][kSlots] = {}, pull[kLanes] = {};
  Gate<float> gate[kLanes] = {};

  const auto load_channel = [&](int64_t channel) {
    each_slot<Formula::kReads>([&](auto s) {
      if (has(read, s)) pack.template load<decltype(s)::value>(value, channel);
    });
  };
  if (pack.inside && member < call.size[kChannel]) {
    // The first channel is requested before the gate is used, so that the two waits overlap.
    if constexpr (Formula::kGated) pack.template load<kGate>(value, 0);
    load_channel(member);
    if constexpr (Formula::kGated) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        gate[i] = open_gate(gate_odds(value[i][kGate], [](float x) { return expf(x); }),
                            formula.row.signal == 0.0f);
    }
    for (int64_t channel = member;;) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) formula.apply(value[i], read, gate[i], pull[i], sums);
      each_slot<Formula::kWrites>([&](auto s) {
        if (has(written, s)) pack.template store<decltype(s)::value>(value, channel);
      });
      if ((channel += team) >= call.size[kChannel]) break;
      load_channel(channel);
    }
  }
  if constexpr (Formula::kPulls) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      value[i][kGradGate] = gate_gradient(gate[i], team_sum(pull[i], team));
    if (pack.inside && member == 0 && has(call.present, kGradGate))
      pack.template store<kGradGate>(value, 0);
  }
}

template <class Formula, class Pack>
__global__ void __launch_bounds__(kThreads)
    walk_kernel(const __grid_constant__ Call call, const __grid_constant__ Grid grid) {
  const int64_t sample = blockIdx.x / unsigned(grid.blocks_per_sample);
  const int64_t first = (blockIdx.x - sample * grid.blocks_per_sample) * grid.packs_per_block;

  // One thread does the float64 work, which is slow on most cards.
  __shared__ uint32_t words[sizeof(Formula) / sizeof(uint32_t)];
  if (threadIdx.x == 0) {
    const Formula built(call, sample);
    memcpy(words, &built, sizeof built);
  }
  __syncthreads();
  Formula formula;
  memcpy(&formula, words, sizeof formula);

  float sums[kTerms] = {};
  for (int64_t start = first; start < first + grid.packs_per_block && start < grid.packs_per_sample;
       start += kThreads >> grid.team_shift) {
    const Pack pack(call, grid, sample, start + (threadIdx.x >> grid.team_shift));
    visit(formula, pack, 1 << grid.team_shift, sums);
  }
  if constexpr (Formula::kSums) {
    double total[kTerms];
    block_sum(sums, total);
    if (threadIdx.x) return;
    formula.share(call, sample, total);
    for (int term = 0; term < kTerms; ++term)
      call.partials[int64_t(blockIdx.x) * kTerms + term] = total[term];
  }
}

template <int Terms>
__global__ void __launch_bounds__(kThreads)
    add_up_kernel(const __grid_constant__ Call call, const int64_t members) {
  const double* partials = call.partials + blockIdx.x * members * Terms;
  double own[Terms] = {}, total[Terms];
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < members; i += kThreads)
    for (int term = 0; term < Terms; ++term) own[term] += partials[i * Terms + term];
  block_sum(own, total);
  if (threadIdx.x) return;
  for (int term = 0; term < Terms; ++term) call.loss[term][blockIdx.x] = float(total[term]);
}

template <class Formula>
struct CudaWalk {
  static void run(const Call& call, Place place) {
    const Grid grid = grid_of(call, place.device);
    const int64_t blocks = call.size[kBatch] * grid.blocks_per_sample;
    auto kernel = walk_kernel<Formula, Pack<AnyDtype, AnyDtype, false>>;
    if (!call.uncommon_dtypes) {
      kernel = with_dtypes(call, [&](auto head, auto image) {
        using Head = decltype(head);
        using Image = decltype(image);
        return grid.dense ? walk_kernel<Formula, Pack<Head, Image, true>>
                          : walk_kernel<Formula, Pack<Head, Image, false>>;
      });
    }
    launch(kernel, blocks, place, call, grid);
    if constexpr (Formula::kSums) {
      const int64_t groups = call.per_sample ? call.size[kBatch] : 1;
      launch(add_up_kernel<kTerms>, groups, place, call, blocks / groups);
    }
  }
};

}  // namespace
}  // namespace dualkern::cuda
