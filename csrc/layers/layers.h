// The network's layers on a CPU, as the kernels see them: addresses, sizes and strides in elements.
#pragma once

#include <stdint.h>

#include <vector>

#include "../call.h"

namespace dualkern::layers {

// An address from Python; null for what is absent.
struct Address {
  uintptr_t value;
  template <class T = float>
  T* as() const {
    return reinterpret_cast<T*>(value);
  }
};

// Dense images. Several of them stand for their concatenation along the channels.
struct Part {
  Address data;
  int64_t channels;
};

// A float for each sample and channel. A stride of 0 shares them between the samples.
struct PerChannel {
  Address data;
  int64_t stride;
};

// The rows of a norm's table, which is batch × rows × channels: the twin of backends/norm.py.
//   normalised = (x − center)·rstd + level        result = (x − center)·slope + offset
enum Coefficient { kCenter, kSlope, kOffset, kRstd, kLevel, kCoefficients };

// GroupNorm of x + add, then gain and bias, then SiLU if asked.
struct Norm {
  std::vector<Part> parts;
  Dtype dtype;
  bool planar;  // NCHW, not channels-last
  int64_t batch, pixels, groups;
  double eps;
  PerChannel add, gain, bias;
  bool silu;
  Address table, out;  // without `out`, only the table is made
};

struct NormGradient {
  Norm norm;
  Address upstream, grad;
  Address sums;  // 3 × batch × channels: the gradients of add, gain and bias
};

// What a convolution reads: channels-last float32, normalised and upsampled on the way if asked.
struct Source {
  std::vector<Part> parts;
  int64_t batch, height, width;
  Address table;
  bool silu, upsample;
};

// `pad` zeros come before the image, and after it as many as the output's size calls for.
struct Geometry {
  int64_t size, stride, pad, out_height, out_width;
};

struct Filter {
  Address weight;
  int64_t outputs, output_stride, input_stride, row_stride, column_stride;
  Address bias;
};

// out = (convolution + residual)·scale. The filters' outputs lie side by side.
struct Conv {
  Source source;
  Geometry geometry;
  std::vector<Filter> filters;
  Address residual;
  float scale;
  Address out;
};

struct FilterGradient {
  Source source;
  Geometry geometry;
  Part upstream;
  Address grad;  // outputs × size × size × inputs
};

// batch × count × channels, with `pitch` floats from one token to the next.
struct Tokens {
  Address data;
  int64_t count, pitch;
};

struct Attention {
  Tokens query, key, value, out;
  int64_t batch, heads, head_size;
};

// Each instruction set has one of these.
struct Kernels {
  void (*norm)(const Norm&, int threads);
  void (*norm_gradient)(const NormGradient&, int threads);
  void (*conv)(const Conv&, int threads);
  void (*filter_gradient)(const FilterGradient&, int threads);
  void (*attention)(const Attention&, int threads);
};

// The calling thread's working memory, which only grows, so that later calls take no page faults.
float* scratch(int64_t floats);
int64_t scratch_bytes();

}  // namespace dualkern::layers
