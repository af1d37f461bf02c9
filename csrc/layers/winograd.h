// Winograd's F(4×4, 3×3) at the points 0, ±1, ±2 and ∞: 36 multiplications for 16 outputs, not 144.
//
//   outputs = Aᵀ [(G filter Gᵀ) ⊙ (Bᵀ patch B)] A
//
// Each struct is one of these matrices, or its transpose for the filter's gradient.
#pragma once

#include "lanes.h"

namespace dualkern::layers {
namespace {

constexpr int kTile = 4, kPoints = 6, kPositions = kPoints * kPoints;
// Where every value comes twice, as after upsampling, the transform at −1 is zero.
constexpr int kMinusOne = 2;

struct PatchToPoints {  // Bᵀ
  static constexpr int kIn = kPoints, kOut = kPoints;
  static DK_INLINE void apply(const Vec* d, Vec* out) {
    const Vec even1 = d[4] - 4 * d[2], odd1 = d[3] - 4 * d[1];
    const Vec even2 = d[4] - d[2], odd2 = d[3] - d[1];
    out[0] = even2 + 4 * (d[0] - d[2]);
    out[1] = even1 + odd1;
    out[2] = even1 - odd1;
    out[3] = even2 + 2 * odd2;
    out[4] = even2 - 2 * odd2;
    out[5] = (d[5] - d[3]) - 4 * odd2;
  }
};

struct FilterToPoints {  // G, without its rows' factors: 1/4, −1/6, −1/6, 1/24, 1/24 and 1
  static constexpr int kIn = 3, kOut = kPoints;
  static DK_INLINE void apply(const Vec* g, Vec* out) {
    const Vec even1 = g[0] + g[2], even2 = g[0] + 4 * g[2];
    out[0] = g[0];
    out[1] = even1 + g[1];
    out[2] = even1 - g[1];
    out[3] = even2 + 2 * g[1];
    out[4] = even2 - 2 * g[1];
    out[5] = g[2];
  }
};

struct PointsToTile {  // Aᵀ, with those factors, which cost less here
  static constexpr int kIn = kPoints, kOut = kTile;
  static DK_INLINE void apply(const Vec* m, Vec* out) {
    const Vec sum1 = (m[1] + m[2]) * (-1.0f / 6), gap1 = (m[1] - m[2]) * (-1.0f / 6);
    const Vec sum2 = m[3] + m[4], gap2 = m[3] - m[4];
    out[0] = sum1 + m[0] * 0.25f + sum2 * (1.0f / 24);
    out[1] = gap1 + gap2 * (1.0f / 12);
    out[2] = sum1 + sum2 * (1.0f / 6);
    out[3] = gap1 + gap2 * (1.0f / 3) + m[5];
  }
};

struct TileToPoints {  // A
  static constexpr int kIn = kTile, kOut = kPoints;
  static DK_INLINE void apply(const Vec* y, Vec* out) {
    const Vec even1 = y[0] + y[2], odd1 = y[1] + y[3];
    const Vec even2 = y[0] + 4 * y[2], odd2 = y[1] + 4 * y[3];
    out[0] = y[0];
    out[1] = even1 + odd1;
    out[2] = even1 - odd1;
    out[3] = even2 + 2 * odd2;
    out[4] = even2 - 2 * odd2;
    out[5] = y[3];
  }
};

struct PointsToFilter {  // Gᵀ
  static constexpr int kIn = kPoints, kOut = 3;
  static DK_INLINE void apply(const Vec* u, Vec* out) {
    const Vec sum1 = (u[1] + u[2]) * (-1.0f / 6), sum2 = u[3] + u[4];
    out[0] = u[0] * 0.25f + sum1 + sum2 * (1.0f / 24);
    out[1] = (u[2] - u[1]) * (1.0f / 6) + (u[3] - u[4]) * (1.0f / 12);
    out[2] = sum1 + sum2 * (1.0f / 6) + u[5];
  }
};

// A direct convolution is the same pipeline with nothing transformed.
template <int Size>
struct Unchanged {
  static constexpr int kIn = Size, kOut = Size;
  static DK_INLINE void apply(const Vec* in, Vec* out) {
    DK_UNROLL for (int i = 0; i < Size; ++i) out[i] = in[i];
  }
};

// Applies a matrix down the columns and then along the rows: get(row, column), put(row, column, v).
template <class Matrix, class Get, class Put>
DK_INLINE void transform(Get&& get, Put&& put) {
  Vec half[Matrix::kOut][Matrix::kIn], in[Matrix::kIn], out[Matrix::kOut];
  DK_UNROLL for (int column = 0; column < Matrix::kIn; ++column) {
    DK_UNROLL for (int row = 0; row < Matrix::kIn; ++row) in[row] = get(row, column);
    Matrix::apply(in, out);
    DK_UNROLL for (int row = 0; row < Matrix::kOut; ++row) half[row][column] = out[row];
  }
  DK_UNROLL for (int row = 0; row < Matrix::kOut; ++row) {
    Matrix::apply(half[row], out);
    DK_UNROLL for (int column = 0; column < Matrix::kOut; ++column) put(row, column, out[column]);
  }
}

// A way to convolve: the matrices for the patches, the tiles of output, and the filter's gradient.
struct Winograd {
  using Patch = PatchToPoints;
  using Tile = PointsToTile;
  using TileGradient = TileToPoints;
  using WeightGradient = PointsToFilter;
  static constexpr int kSize = 3;
};

template <int Size>
struct Direct {
  using Patch = Unchanged<Size>;
  using Tile = Unchanged<1>;
  using TileGradient = Unchanged<1>;
  using WeightGradient = Unchanged<Size>;
  static constexpr int kSize = Size;
};

// Calls visit(method) with the quickest for this shape. On a map of a few pixels most of a
// Winograd tile is padding.
template <class Visit>
void with_method(const Geometry& shape, Visit&& visit) {
  if (shape.size == 1) return visit(Direct<1>{});
  const int64_t tiles = divide_up(shape.out_height, kTile) * divide_up(shape.out_width, kTile);
  if (shape.stride > 1 || 9 * shape.out_height * shape.out_width <= kPositions * tiles)
    return visit(Direct<3>{});
  visit(Winograd{});
}

}  // namespace
}  // namespace dualkern::layers
