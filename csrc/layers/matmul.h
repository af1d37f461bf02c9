// The product of two small matrices that are already in cache.
#pragma once

#include "lanes.h"

namespace dualkern::layers {
namespace {

// Channels are cut into blocks of this many, so that a block of weights fits the first cache.
constexpr int64_t kBlock = 64;

// c = a·b, or c += a·b. Rows of b and c are dense, and padded to whole vectors.
struct Product {
  const float* a;
  int64_t a_row, a_step;  // a's strides along its rows and along the depth
  const float* b;
  int64_t b_row;
  float* c;
  int64_t c_row;
  int64_t rows, depth, columns;
  bool accumulate;
};

// As many sums as leave registers for a row of b and one value of a.
constexpr int kMostRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kMostVectors = 4;
#else
constexpr int kMostVectors = 2;
#endif

template <int Rows, int Vectors>
DK_INLINE void multiply_in_registers(const Product& p, int64_t row, int64_t column) {
  const int64_t a_row = p.a_row, a_step = p.a_step, b_row = p.b_row, c_row = p.c_row;
  const float *a = p.a + row * a_row, *b = p.b + column;
  float* c = p.c + row * c_row + column;
  Vec sums[Rows][Vectors] = {};
  for (int64_t left = p.depth; left > 0; --left, a += a_step, b += b_row) {
    Vec factors[Vectors];
    DK_UNROLL for (int v = 0; v < Vectors; ++v) factors[v] = load(b + v * kLanes);
    DK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec value = splat(a[r * a_row]);
      DK_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += value * factors[v];
    }
  }
  const bool accumulate = p.accumulate;
  DK_UNROLL for (int r = 0; r < Rows; ++r) {
    DK_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* to = c + r * c_row + v * kLanes;
      write(to, accumulate ? sums[r][v] + load(to) : sums[r][v]);
    }
  }
}

template <int Rows, int Vectors = kMostVectors>
DK_INLINE void multiply_rows(const Product& p, int64_t row, int64_t column = 0) {
  for (; p.columns - column > (Vectors - 1) * kLanes; column += Vectors * kLanes)
    multiply_in_registers<Rows, Vectors>(p, row, column);
  if constexpr (Vectors > 1) multiply_rows<Rows, Vectors - 1>(p, row, column);
}

template <int Rows = kMostRows>
__attribute__((noinline)) void multiply(const Product& product, int64_t row = 0) {
  const Product p = product;  // a copy, which the stores cannot alias
  for (; p.rows - row >= Rows; row += Rows) multiply_rows<Rows>(p, row);
  if constexpr (Rows > 1) {
    if (row < p.rows) multiply<Rows - 1>(product, row);
  }
}

}  // namespace
}  // namespace dualkern::layers
