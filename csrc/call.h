// Everything a kernel knows about one call: pointers, strides and scalars.
#pragma once

#include <cstdint>

namespace dualkern {

// Dtype, Axis and Slot are mirrored in dualkern/backends/layout.py.
enum Dtype { kFloat32, kBfloat16, kFloat16, kBool };

static constexpr int64_t size_of(Dtype dtype) {
  return dtype == kFloat32 ? 4 : dtype == kBool ? 1 : 2;
}

enum Axis { kBatch, kChannel, kDepth, kHeight, kWidth, kAxes };

enum Slot {
  kX0Head,
  kLinearHead,  // ε̂ of a dual model, or the only head of any other
  kGate,
  kImage,  // x_t in a step, x0 in a loss
  kNoise,
  kStepNoise,
  kMask,
  kPending1,  // what earlier steps have set aside for this one, the next, and the one after
  kPending2,
  kPending3,
  kResult,  // x_prev; a backward kernel reads its gradient here
  kGradX0Head,
  kGradLinearHead,
  kGradGate,
  kGradImage,
  kGradNoise,
  kGradStepNoise,
  kSlots
};

constexpr unsigned kHeadSlots = 1 << kX0Head | 1 << kLinearHead | 1 << kGate | 1 << kGradX0Head |
                                1 << kGradLinearHead | 1 << kGradGate;

enum Term { kTotal, kTermX, kTermEps, kTermMu, kTerms };

struct Operand {
  char* data;             // null when absent
  int64_t stride[kAxes];  // in bytes
  Dtype dtype;
};

// Sample b has data[b * stride] + constant, or the constant alone when data is null.
template <class Stored, class Value = Stored>
struct PerSample {
  const Stored* data;
  int64_t stride;
  Value constant;
};

struct Call {
  int64_t size[kAxes];
  Operand operand[kSlots];
  unsigned present;  // one bit a slot
  bool channels_inner;

  // The dtypes that all heads and all images share, unless the mix is an uncommon one.
  Dtype head_dtype, image_dtype;
  bool uncommon_dtypes;

  // Coefficients come from a solver's row if there is one, and otherwise from the schedule.
  const float* row;
  const double* levels;
  int64_t last_timestep;
  int column;
  PerSample<int64_t> t, t_prev;
  double eta;
  float clip;  // 0 for none
  bool keep;

  PerSample<float, double> weight[kTerms];  // weight[kTotal] is unused
  PerSample<float, double> upstream[kTerms];
  bool per_sample;
  float* loss[kTerms];
  double* partials;  // CUDA scratch: kTerms values a block
};

}  // namespace dualkern
