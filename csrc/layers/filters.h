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

// Weights that will be gathered next. They are fetched a little at a time during the arithmetic,
// since at small batches a convolution would otherwise spend half its time waiting for them.
struct Upcoming {
  const float* first;
  int64_t output_stride, tap_stride;

  Upcoming(const Filter& f, int64_t output, int64_t input)
      : first(f.weight.as() + output * f.output_stride + input * f.input_stride),
        output_stride(f.output_stride),
        tap_stride(f.input_stride == 1 ? f.column_stride : kBlock) {}

  // `at` counts floats in an outputs × kBlock plane.
  DK_INLINE void fetch(int tap, uint64_t at) const {
    __builtin_prefetch(first + at / kBlock * output_stride + tap * tap_stride + at % kBlock, 0, 2);
  }
};

// Calls put(column, vector) along one row of Winograd's positions.
template <int Row, class Put>
DK_INLINE void transform_row(const float* taps, Put&& put) {
  transform<FilterToPoints>([&](int y, int x) { return load(taps + (y * 3 + x) * kFilterPlane); },
                            [&](int y, int x, Vec value) {
                              if (y == Row) put(x, value);
                            });
}

// One row at a time, so that the planes are used while in cache.
template <int Row>
void transform_taps(const float* taps, int64_t floats, float* to, const Upcoming next) {
  for (int64_t at = 0; at < floats; at += kLanes) {
    next.fetch(Row, at);
    if (Row < 3) next.fetch(kPoints + Row, at);
    transform_row<Row>(taps + at, [&](int x, Vec v) { write(to + x * kFilterPlane + at, v); });
  }
}

// For so few tiles, storing the transformed weights would cost more than multiplying by them.
constexpr int kFewTiles = kMostRows * kMostVectors / kPoints;

// One vector of outputs. `patches`, whose pitch is kBlock, and `sums` are at the row's start.
struct RowProduct {
  const float *taps, *patches;
  int64_t patch_plane, depth;
  float* sums;
  int64_t sum_plane, sum_pitch;
  bool accumulate;
};

template <int Row, int Tiles = kFewTiles>
void transform_and_multiply(const RowProduct p, int64_t tiles, const Upcoming next) {
  if constexpr (Tiles > 1) {
    if (tiles < Tiles) return transform_and_multiply<Row, Tiles - 1>(p, tiles, next);
  }
  Vec sums[kPoints][Tiles] = {};
  for (int64_t i = 0; i < p.depth; ++i) {
    next.fetch(Row, i * kLanes);
    if (Row < 3) next.fetch(kPoints + Row, i * kLanes);
    transform_row<Row>(p.taps + i * kLanes, [&](int x, Vec weights) {
      DK_UNROLL for (int tile = 0; tile < Tiles; ++tile) sums[x][tile] +=
          splat(p.patches[x * p.patch_plane + tile * kBlock + i]) * weights;
    });
  }
  DK_UNROLL for (int x = 0; x < kPoints; ++x) {
    DK_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      float* to = p.sums + x * p.sum_plane + tile * p.sum_pitch;
      write(to, p.accumulate ? sums[x][tile] + load(to) : sums[x][tile]);
    }
  }
}

// Calls visit(row) for each row of positions, as a constant.
template <class Visit, int... Row>
DK_INLINE void each_row(Visit&& visit, std::integer_sequence<int, Row...>) {
  (visit(std::integral_constant<int, Row>{}), ...);
}

template <class Visit>
DK_INLINE void each_row(Visit&& visit) {
  each_row(visit, std::make_integer_sequence<int, kPoints>{});
}

}  // namespace
}  // namespace dualkern::layers
