// The convolution: patches in, a matrix product for each position, tiles of output out.
#pragma once

#include <omp.h>

#include <numeric>

#include "filters.h"
#include "patches.h"

namespace dualkern::layers {
namespace {

template <class Method>
class Convolver {
  using Patch = typename Method::Patch;
  using Tile = typename Method::Tile;
  static constexpr bool kWinograd = std::is_same_v<Method, Winograd>;
  static constexpr int kSide = Tile::kOut, kTaps = Method::kSize * Method::kSize;

 public:
  explicit Convolver(const Conv& conv)
      : conv_(conv),
        shape_(conv.geometry),
        strips_(conv.source.batch, shape_.out_height, shape_.out_width, kSide),
        inputs_(channels_of(conv.source.parts)) {
    for (const Filter& filter : conv.filters) {
      for (int64_t o = 0; o < filter.outputs; o += kBlock)
        blocks_.push_back({&filter, o, lesser(kBlock, filter.outputs - o), outputs_ + o});
      outputs_ += filter.outputs;
    }
  }

  // A task is a round of tiles for a share of the outputs. Each round transforms the weights anew
  // and each share the patches, so the work is cut only as finely as the cache and threads need.
  void run(int threads) const {
    const int64_t wanted = kTaps > 1 ? greater(64, lesser(128, 32768 / inputs_)) : 256;
    const int64_t blocks = blocks_.size(), needed = divide_up(strips_.size * strips_.band, wanted);
    const bool few_tiles = strips_.size * strips_.band * 8 < threads * outputs_;
    const int64_t shares = few_tiles ? std::gcd<int64_t>(threads, blocks) : 1;
    const int64_t rounds = lesser(strips_.size, round_up(needed, threads / shares));
    const int64_t tiles = divide_up(strips_.size, rounds) * strips_.band;

    const Patches<Patch> reader(conv_.source, strips_, kSide * shape_.stride, shape_.pad);
    const Panels patches(Patch::kOut * Patch::kOut, tiles, inputs_);
    const Panels sums(Tile::kIn * Tile::kIn, tiles, lesser(kBlock, outputs_));
    const int64_t own =
        reader.floats() + patches.floats() + sums.floats() + (kTaps + kPoints) * kFilterPlane;
    float* memory = scratch(threads * own);

#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t task = 0; task < rounds * shares; ++task) {
      const Panels my_patches = patches.at(memory + omp_get_thread_num() * own);
      Patches<Patch> my_reader = reader.at(my_patches.data + patches.floats());
      const Panels my_sums = sums.at(my_patches.data + patches.floats() + reader.floats());
      const int64_t round = task / shares, share = task % shares;
      const int64_t begin = round * strips_.size / rounds,
                    end = (round + 1) * strips_.size / rounds;
      const int64_t first = strips_.tiles_before(begin);
      for (int64_t i = begin; i < end; ++i)
        my_reader.write_to(my_patches, strips_.tiles_before(i) - first, strips_[i]);
      for (int64_t b = share * blocks / shares; b < (share + 1) * blocks / shares; ++b) {
        const int64_t count = strips_.tiles_before(end) - first;
        if (kWinograd && count <= kFewTiles && patches.pitch == kBlock)
          multiply_few(my_patches, count, blocks_[b], my_sums);
        else
          multiply_all(my_patches, count, blocks_[b], my_sums);
        for (int64_t i = begin; i < end; ++i) write_out(my_sums, first, strips_[i], blocks_[b]);
      }
    }
  }

 private:
  // The weights are worked on in the memory after `sums`.
  __attribute__((noinline)) void multiply_all(const Panels& patches, int64_t tiles,
                                              const Outputs& outputs, const Panels& sums) const {
    float *taps = sums.data + sums.floats(), *points = taps + kTaps * kFilterPlane;
    const int64_t pitch = round_up(outputs.count, kLanes);
    for (int64_t block = 0; block < patches.blocks; ++block) {
      const int64_t depth = lesser(kBlock, inputs_ - block * kBlock);
      gather_taps<Method::kSize>(outputs, block * kBlock, depth, pitch, taps);
      const auto add = [&](int position, const float* weights, int to, int64_t depth, bool more) {
        multiply({patches(block, position), patches.pitch, 1, weights, pitch, sums(0, to),
                  sums.pitch, tiles, depth, outputs.count, block > 0 || more});
      };
      if constexpr (kWinograd) {
        const bool doubled = conv_.source.upsample && shape_.pad == 1;
        const Upcoming next = after(outputs, block);
        each_row([&](auto y) {
          if (!doubled || y != kMinusOne) transform_taps<y>(taps, depth * pitch, points, next);
          for (int x = 0, position = y * kPoints; x < kPoints; ++x, ++position) {
            if (!doubled || (y != kMinusOne && x != kMinusOne))
              add(position, points + x * kFilterPlane, position, depth, false);
            else if (block == 0)
              add(position, points, position, 0, false);
          }
        });
      } else {
        for (int tap = 0; tap < kTaps; ++tap) add(tap, taps + tap * kFilterPlane, 0, depth, tap);
      }
    }
  }

  __attribute__((noinline)) void multiply_few(const Panels& patches, int64_t tiles,
                                              const Outputs& outputs, const Panels& sums) const {
    float* taps = sums.data + sums.floats();
    for (int64_t o = 0; o < outputs.count; o += kLanes) {
      const Outputs some = {outputs.filter, outputs.first + o, lesser(kLanes, outputs.count - o),
                            0};
      for (int64_t block = 0; block < patches.blocks; ++block) {
        const int64_t depth = lesser(kBlock, inputs_ - block * kBlock);
        gather_taps<3>(some, block * kBlock, depth, kLanes, taps);
        each_row([&](auto y) {
          transform_and_multiply<y>({taps, patches(block, y * kPoints), patches.plane, depth,
                                     sums(0, y * kPoints) + o, sums.plane, sums.pitch, block > 0},
                                    tiles, after(some, block));
        });
      }
    }
  }

  Upcoming after(const Outputs& outputs, int64_t block) const {
    const int64_t input = (block + 1) * kBlock;
    if (input < inputs_) return {*outputs.filter, outputs.first, input};
    return {*outputs.filter, outputs.first + outputs.count, 0};
  }

  __attribute__((noinline)) void write_out(const Panels& sums, int64_t first, const Strip& strip,
                                           const Outputs& outputs) const {
    const int64_t top = strip.row * kSide, rows = shape_.out_height - top;
    const int64_t pixel = outputs_, line = shape_.out_width * pixel, plane = sums.plane;
    const float *bias = outputs.filter->bias.as(), *residual = conv_.residual.as();
    float* out = conv_.out.as();
    const float scale = conv_.scale;
    for (int64_t i = 0; i < strip.count; ++i) {
      const int64_t left = (strip.column + i) * kSide, columns = shape_.out_width - left;
      const int64_t corner =
          (strip.sample * shape_.out_height + top) * line + left * pixel + outputs.channel;
      const auto write_tile = [&](int64_t c, int64_t some, int64_t rows,
                                  int64_t columns) DK_ALWAYS {
        const float* from = sums(0, 0, strip.first - first + i) + c;
        const Vec offset = bias ? load_some(bias + outputs.first + c, some) : Vec{};
        transform<Tile>([&](int y, int x) { return load(from + (y * Tile::kIn + x) * plane); },
                        [&](int y, int x, Vec value) DK_ALWAYS {
                          if (y >= rows || x >= columns) return;
                          const int64_t at = corner + c + y * line + x * pixel;
                          __builtin_prefetch(out + at + kSide * line, 1, 2);
                          if (residual) __builtin_prefetch(residual + at + kSide * line, 0, 2);
                          value += offset;
                          if (residual) value += load_some(residual + at, some);
                          store_some(out + at, value * scale, some);
                        });
      };
      int64_t c = 0;
      if (rows >= kSide && columns >= kSide)
        for (; c + kLanes <= outputs.count; c += kLanes) write_tile(c, kLanes, kSide, kSide);
      for (; c < outputs.count; c += kLanes) write_tile(c, outputs.count - c, rows, columns);
    }
  }

  const Conv& conv_;
  const Geometry shape_;
  const Strips strips_;
  const int64_t inputs_;
  int64_t outputs_ = 0;
  std::vector<Outputs> blocks_;
};

void conv(const Conv& given, int threads) {
  Conv call = given;
  Geometry& shape = call.geometry;
  // A 1×1 convolution does not care for rows, and long ones make long strips.
  if (shape.size == 1 && shape.stride == 1 && !call.source.upsample) {
    call.source.width = shape.out_width = shape.out_height * shape.out_width;
    call.source.height = shape.out_height = 1;
  }
  with_method(shape, [&](auto method) { Convolver<decltype(method)>(call).run(threads); });
}

}  // namespace
}  // namespace dualkern::layers
