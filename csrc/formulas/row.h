// One sample's coefficients: the twin of dualkern/coefficients.py.
#pragma once

#include "common.h"

namespace dualkern {
namespace {

enum Level { kSignal, kSpread, kOverSignal, kOverSpread, kLevelColumns = 14 };

struct Row {
  float signal, spread;         // √ᾱ and √(1−ᾱ)
  float from_image, from_head;  // the linear head's estimate of x0
  float image, raw, clipped;    // weights of x_t, m and clamp(m) in the result
  float noise;
};

// What follows a Row in a solver's table: the weights of the clipped m, x̂ and linear estimate in
// this step's result, and in each of the next three.
struct Shares {
  float weight[4][3];
};

DK_INLINE Row row_of(const Call& call, int64_t sample) {
  if (call.row) return *reinterpret_cast<const Row*>(call.row);

  const int64_t t = at(call.t, sample), t_prev = at(call.t_prev, sample);
  if (t < 0 || t > call.last_timestep || t_prev < -1 || t_prev > t)
    return {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN};
  const double* now = call.levels + (t + 1) * kLevelColumns;
  const double* next = call.levels + (t_prev + 1) * kLevelColumns;

  double a = t == t_prev ? 1.0 : next[kSpread] * now[kOverSpread], sigma = 0.0;
  if (call.eta > 0.0 && t != t_prev) {
    const double root = a * now[kSignal] * next[kOverSignal];
    const double snr_ratio = fmin(root * root, 1.0), eta2 = call.eta * call.eta;
    sigma = call.eta * next[kSpread] * sqrt(1.0 - snr_ratio);
    a *= sqrt(1.0 - eta2 + eta2 * snr_ratio);
  }
  const double direction = -a * now[kSignal];
  return {float(now[kSignal]),
          float(now[kSpread]),
          float(now[call.column]),
          float(now[call.column + 1]),
          float(a),
          float(call.keep ? direction : 0.0),
          float(call.keep ? next[kSignal] : next[kSignal] + direction),
          float(sigma)};
}

// The slots to load for a sample: one whose weight is zero may hold anything.
DK_INLINE unsigned slots_to_read(const Call& call, const Row& row) {
  unsigned slots = call.present;
  if (row.noise == 0.0f) slots &= ~kSet<kStepNoise>;
  return slots;
}

}  // namespace
}  // namespace dualkern
