// Turns a block of weights into the right-hand sides of the matrix products, just before use.
// Nothing is kept between calls, so nothing can go stale.
#pragma once

#include "matmul.h"
#include "winograd.h"

namespace dualkern::layers {
namespace {

// Up to kBlock outputs of one filter; `channel` is their place in the convolution's result.
struct Outputs {
  const Filter* filter;
  int64_t first, count, channel;
};

// A plane is inputs × outputs, with a line to spare so that planes do not collide in the cache.
constexpr int64_t kFilterPlane = kBlock * kBlock + 16;

// Writes a plane for each tap, whose rows are `pitch` floats apart.
template <int Size>
void gather_taps(const Outputs& outputs, int64_t input, int64_t inputs, int64_t pitch, float* to) {
  constexpr int kTaps = Size * Size;
  const Filter f = *outputs.filter;
  const bool taps_inner = f.input_stride == kTaps && f.row_stride == Size && f.column_stride == 1;
  for (int64_t o = 0; o < outputs.count; o += kLanes, to += kLanes) {
    const float* from =
        f.weight.as() + (outputs.first + o) * f.output_stride + input * f.input_stride;
    const int64_t some = lesser(kLanes, outputs.count - o);
    if (taps_inner) {
      each_column(from, f.output_stride, some, inputs * kTaps, [=](uint32_t at, Vec values) {
        write(to + at % kTaps * kFilterPlane + at / kTaps * pitch, values);
      });
      continue;
    }
    for (int tap = 0; tap < kTaps; ++tap) {
      const float* weights = from + tap / Size * f.row_stride + tap % Size * f.column_stride;
      const auto put = [=](int64_t i, Vec v) { write(to + tap * kFilterPlane + i * pitch, v); };
      if (f.input_stride == 1) {
        each_column(weights, f.output_stride, some, inputs, put);
        continue;
      }
      for (int64_t i = 0; i < inputs; ++i, weights += f.input_stride) {
        Vec values = {};
        if (f.output_stride == 1)
          values = load_some(weights, some);
        else
          for (int lane = 0; lane < some; ++lane) values[lane] = weights[lane * f.output_stride];
        put(i, values);
      }
    }
  }
}

// One row of Winograd's positions at a time, so that the planes are used while in cache.
template <int Row>
void transform_taps(const float* taps, int64_t floats, float* to) {
  for (int64_t at = 0; at < floats; at += kLanes) {
    transform<FilterToPoints>(
        [&](int y, int x) { return load(taps + (y * 3 + x) * kFilterPlane + at); },
        [&](int y, int x, Vec value) {
          if (y == Row) write(to + x * kFilterPlane + at, value);
        });
  }
}

constexpr void (*kTransformTaps[kPoints])(const float*, int64_t, float*) = {
    transform_taps<0>, transform_taps<1>, transform_taps<2>,
    transform_taps<3>, transform_taps<4>, transform_taps<5>};

}  // namespace
}  // namespace dualkern::layers
