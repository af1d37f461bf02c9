// Estimate x0, clip it, and combine. q_sample and dual_x0 are steps with other coefficients.
#pragma once

#include "row.h"

namespace dualkern {
namespace {

template <bool Dual>
struct Estimator {
  static constexpr bool kGated = Dual, kSums = false;
  static constexpr unsigned kInputs = kSet<kLinearHead, kImage> | (Dual ? kSet<kX0Head> : 0);

  Row row;
  float clip;
  bool clips, keeps_raw;
  bool moves;  // false where the result is the estimate itself

  Estimator() = default;
  DK_INLINE Estimator(const Call& call, int64_t sample)
      : row(row_of(call, sample)),
        clip(call.clip),
        clips(clip > 0),
        keeps_raw(row.raw != 0),
        moves(keeps_raw || row.image != 0 || row.clipped != 1) {}

  template <class V>
  DK_INLINE V linear_estimate(const V* value) const {
    return row.from_image * value[kImage] + row.from_head * value[kLinearHead];
  }

  template <class V>
  DK_INLINE V estimate(const V* value, Gate<V> gate) const {
    if constexpr (Dual)
      return gate.r * value[kX0Head] + gate.q * linear_estimate(value);
    else
      return linear_estimate(value);
  }
};

template <bool Dual>
struct Step : Estimator<Dual> {
  using Base = Estimator<Dual>;
  using Base::Base, Base::row, Base::clip;

  static constexpr bool kPulls = false;
  static constexpr unsigned kOptional = kSet<kStepNoise>;
  static constexpr unsigned kReads = Base::kInputs | kOptional;
  static constexpr unsigned kWrites = kSet<kResult>;

  template <class V>
  DK_INLINE void apply(V* value, unsigned read, Gate<V> gate, V&, V*) const {
    const V raw = this->estimate(value, gate);
    const V clipped = this->clips ? clamp(raw, clip) : raw;
    V result = clipped;
    if (this->moves) {
      result = row.image * value[kImage] + row.clipped * clipped;
      if (this->keeps_raw) result += row.raw * raw;
    }
    if (has(read, kStepNoise)) result += row.noise * value[kStepNoise];
    value[kResult] = result;
  }
};

// A solver's step. It keeps sums for the steps ahead, not past estimates: three images, not nine.
template <bool Dual>
struct SolverStep : Step<Dual> {
  using Base = Step<Dual>;

  static constexpr unsigned kPending = kSet<kPending1, kPending2, kPending3>;
  static constexpr unsigned kOptional = Base::kOptional | kPending;
  static constexpr unsigned kReads = Base::kReads | kPending, kWrites = Base::kWrites | kPending;

  Shares shares;

  SolverStep() = default;
  DK_INLINE SolverStep(const Call& call, int64_t sample)
      : Base(call, sample),
        shares(*reinterpret_cast<const Shares*>(call.row + sizeof(Row) / sizeof(float))) {}

  template <class V>
  DK_INLINE void apply(V* value, unsigned read, Gate<V> gate, V& pull, V* sums) const {
    const auto bounded = [&](V x) { return this->clips ? clamp(x, this->clip) : x; };
    const V blend = bounded(this->estimate(value, gate));
    const V x0_head = Dual ? bounded(value[kX0Head]) : V{};
    const V linear = Dual ? bounded(this->linear_estimate(value)) : V{};
    const auto share = [&](int ahead) {
      const float* weight = shares.weight[ahead];
      V sum = weight[0] * blend;
      if constexpr (Dual) sum += weight[1] * x0_head + weight[2] * linear;
      return ahead < 3 && has(read, kPending1 + ahead) ? sum + value[kPending1 + ahead] : sum;
    };
    Base::apply(value, read, gate, pull, sums);
    value[kResult] += share(0);
    value[kPending1] = share(1);
    value[kPending2] = share(2);
    value[kPending3] = share(3);
  }
};

template <bool Dual>
struct StepBackward : Estimator<Dual> {
  using Base = Estimator<Dual>;
  using Base::Base, Base::row, Base::clip;

  static constexpr bool kPulls = Dual;
  static constexpr unsigned kWrites =
      kSet<kGradLinearHead, kGradImage, kGradStepNoise> | (Dual ? kSet<kGradX0Head> : 0);
  static constexpr unsigned kOptional = kWrites;
  static constexpr unsigned kReads = Base::kInputs | kSet<kResult>;

  template <class V>
  DK_INLINE void apply(V* value, unsigned, Gate<V> gate, V& pull, V*) const {
    const V upstream = value[kResult];
    V slope = V{} + row.clipped;
    if (this->clips) {
      const V raw = this->estimate(value, gate);
      slope = (raw < 0.0f ? -raw : raw) <= clip ? slope : V{};
    }
    V to_linear = (slope + row.raw) * upstream;
    if constexpr (Dual) {
      pull += to_linear * (value[kX0Head] - this->linear_estimate(value));
      value[kGradX0Head] = gate.r * to_linear;
      to_linear *= gate.q;
    }
    value[kGradLinearHead] = row.from_head * to_linear;
    value[kGradImage] = row.image * upstream + row.from_image * to_linear;
    value[kGradStepNoise] = row.noise * upstream;
  }
};

}  // namespace
}  // namespace dualkern
