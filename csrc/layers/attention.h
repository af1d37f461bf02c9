// Softmax attention. Vectors run across a block of queries, so heads of any size fill them and
// the softmax needs no sums across lanes.
#pragma once

#include <omp.h>

#include "matmul.h"

namespace dualkern::layers {
namespace {

// Replaces keys × queries scores by weights, and gives each query the inverse of their sum.
inline void exponentiate(float* scores, int64_t keys, int64_t queries, float* inverse) {
  for (int64_t q = 0; q < queries; q += kLanes) {
    Vec highest = load(scores + q), total = {};
    for (int64_t key = 1; key < keys; ++key) {
      const Vec score = load(scores + key * kBlock + q);
      highest = score > highest ? score : highest;
    }
    for (int64_t first = 0; first < keys; first += kBlock) {
      Vec sum = {};
      for (int64_t key = first; key < lesser(keys, first + kBlock); ++key) {
        const Vec below = load(scores + key * kBlock + q) - highest;
        // Far smaller weights would make subnormal products, which are slow.
        const Vec weight = bounded_exp(-60.0f > below ? splat(-60.0f) : below);
        write(scores + key * kBlock + q, weight);
        sum += weight;
      }
      total += sum;
    }
    write(inverse + q, 1.0f / total);
  }
}

void attention(const Attention& call, int threads) {
  const int64_t size = call.head_size, keys = call.key.count;
  const int64_t blocks = divide_up(call.query.count, kBlock);
  const int64_t own = (keys + size + 1) * kBlock;
  const float scale = 1 / sqrtf(size);
  float* memory = scratch(threads * own);

#pragma omp parallel for collapse(3) schedule(static) num_threads(threads)
  for (int64_t sample = 0; sample < call.batch; ++sample) {
    for (int64_t head = 0; head < call.heads; ++head) {
      for (int64_t block = 0; block < blocks; ++block) {
        float* scores = memory + omp_get_thread_num() * own;
        float *across = scores + keys * kBlock, *inverse = across + size * kBlock;
        const int64_t first = block * kBlock, queries = lesser(kBlock, call.query.count - first);
        const auto at = [&](const Tokens& tokens, int64_t token) {
          return tokens.data.as() + (sample * tokens.count + token) * tokens.pitch + head * size;
        };

        for (int64_t q = 0; q < queries; q += kLanes) {
          each_column(
              at(call.query, first + q), call.query.pitch, queries - q, size,
              [=](int64_t i, Vec values) { write(across + i * kBlock + q, values * scale); });
        }
        for (int64_t i = 0; i < size; i += 2 * kBlock) {
          multiply({at(call.key, 0) + i, call.key.pitch, 1, across + i * kBlock, kBlock, scores,
                    kBlock, keys, lesser(2 * kBlock, size - i), queries, i > 0});
        }
        exponentiate(scores, keys, queries, inverse);
        for (int64_t key = 0; key < keys; key += kBlock) {
          multiply({at(call.value, key), 1, call.value.pitch, scores + key * kBlock, kBlock, across,
                    kBlock, size, lesser(kBlock, keys - key), queries, key > 0});
        }
        for (int64_t i = 0; i < size; i += kLanes) {
          float* out = at(call.out, first) + i;
          each_column(across + i * kBlock, kBlock, size - i, queries, [&](int64_t q, Vec values) {
            store_some(out + q * call.out.pitch, values * inverse[q], size - i);
          });
        }
      }
    }
  }
}

}  // namespace
}  // namespace dualkern::layers
