// The three losses and, in the same pass, the step from the x_t that x0 and the noise make.
#pragma once

#include "row.h"

namespace dualkern {
namespace {

template <class V>
struct Errors {
  V x, eps;  // x̂ − x0 and ε̂ − ε
  V linear;  // x_ε − x0
  V blend;   // m − x0
};

struct Scorer {
  static constexpr bool kGated = true;
  static constexpr unsigned kInputs = kSet<kX0Head, kLinearHead, kImage, kNoise, kMask>;

  Row row;

  Scorer() = default;
  DK_INLINE Scorer(const Call& call, int64_t sample) : row(row_of(call, sample)) {}

  // What turns a sum of squared errors into a term; NaN for a timestep out of range.
  DK_INLINE double scale(const Call& call, int term) const {
    int64_t count = call.per_sample ? 1 : call.size[kBatch];
    for (int axis = kChannel; axis < kAxes; ++axis) count *= call.size[axis];
    const double b = row.clipped;
    return (term == kTermMu ? b * b : 1.0 + 0.0 * b) / double(count);
  }

  template <class V>
  DK_INLINE Errors<V> errors(const V* value, Gate<V> gate) const {
    const V x = value[kX0Head] - value[kImage], eps = value[kLinearHead] - value[kNoise];
    const V linear = row.from_head * eps;
    return {x, eps, linear, gate.r * x + gate.q * linear};
  }

  // Selected, not only multiplied: what is masked out may be NaN.
  template <class V>
  static DK_INLINE V masked(V amount, const V* value, unsigned read) {
    if (!has(read, kMask)) return amount;
    return value[kMask] != 0.0f ? value[kMask] * amount : V{};
  }
};

template <bool Steps>
struct Loss : Scorer {
  using Scorer::Scorer;

  static constexpr bool kPulls = false, kSums = true;
  static constexpr unsigned kOptional = kSet<kMask> | (Steps ? kSet<kStepNoise> : 0);
  static constexpr unsigned kReads = kInputs | kOptional;
  static constexpr unsigned kWrites = Steps ? kSet<kResult> : 0;

  template <class V>
  DK_INLINE void apply(V* value, unsigned read, Gate<V> gate, V&, V* sums) const {
    const Errors<V> error = errors(value, gate);
    sums[kTermX] += masked(error.x * error.x, value, read);
    sums[kTermEps] += masked(error.eps * error.eps, value, read);
    sums[kTermMu] += masked(error.blend * error.blend, value, read);
    if constexpr (Steps) {
      const V x_t = row.signal * value[kImage] + row.spread * value[kNoise];
      value[kResult] = row.image * x_t + row.clipped * (value[kImage] + error.blend);
      if (has(read, kStepNoise)) value[kResult] += row.noise * value[kStepNoise];
    }
  }

  // Turns sums over a part of a sample into that part's share of the four results.
  DK_INLINE void share(const Call& call, int64_t sample, double* sums) const {
    sums[kTotal] = 0.0;
    for (int term = kTermX; term < kTerms; ++term) {
      sums[term] *= scale(call, term);
      sums[kTotal] += at(call.weight[term], sample) * sums[term];
    }
  }
};

struct LossBackward : Scorer {
  static constexpr bool kPulls = true, kSums = false;
  static constexpr unsigned kWrites =
      kSet<kGradX0Head, kGradLinearHead, kGradImage, kGradNoise, kGradStepNoise>;
  static constexpr unsigned kOptional = kWrites | kSet<kMask, kResult>;
  static constexpr unsigned kReads = kInputs | kSet<kResult>;

  float slope[kTerms];

  LossBackward() = default;
  DK_INLINE LossBackward(const Call& call, int64_t sample) : Scorer(call, sample), slope{} {
    const double total = at(call.upstream[kTotal], sample);
    for (int term = kTermX; term < kTerms; ++term) {
      const double upstream =
          total * at(call.weight[term], sample) + at(call.upstream[term], sample);
      slope[term] = float(2.0 * upstream * scale(call, term));
    }
  }

  template <class V>
  DK_INLINE void apply(V* value, unsigned read, Gate<V> gate, V& pull, V*) const {
    const Errors<V> error = errors(value, gate);
    const V gap = error.x - error.linear;
    V to_x = masked(slope[kTermX] * error.x, value, read);
    V to_eps = masked(slope[kTermEps] * error.eps, value, read);
    pull += masked(slope[kTermMu] * error.blend * gap, value, read);

    value[kGradImage] = -to_x;
    value[kGradNoise] = -to_eps;
    value[kGradStepNoise] = V{};
    if (has(read, kResult)) {
      const V to_x_t = row.image * value[kResult], to_blend = row.clipped * value[kResult];
      const V to_linear = gate.q * to_blend;
      pull += to_blend * gap;
      to_x += gate.r * to_blend;
      to_eps += row.from_head * to_linear;
      value[kGradImage] += row.signal * to_x_t + to_linear;
      value[kGradNoise] = row.spread * to_x_t - to_eps;
      value[kGradStepNoise] = row.noise * value[kResult];
    }
    value[kGradX0Head] = to_x;
    value[kGradLinearHead] = to_eps;
  }
};

}  // namespace
}  // namespace dualkern
