// The gradient of a convolution's weights: the same products, summed over the tiles.
#pragma once

#include <omp.h>

#include "patches.h"

namespace dualkern::layers {
namespace {

template <class Method>
void sum_over_tiles(const FilterGradient& call, int threads) {
  using Patch = typename Method::Patch;
  using Tile = typename Method::TileGradient;
  constexpr int kSide = Tile::kIn, kPlaces = Patch::kOut * Patch::kOut, kSize = Method::kSize;
  const Geometry& shape = call.geometry;
  const int64_t batch = call.source.batch, height = shape.out_height, width = shape.out_width;
  const int64_t inputs = channels_of(call.source.parts), outputs = call.upstream.channels;
  const Source upstream = {{call.upstream}, batch, height, width, {}, false, false};
  const Strips strips(batch, height, width, kSide);

  // The length of a round is fixed, so the order of the sums does not depend on the threads.
  const int64_t round = divide_up(256 * (kSide > 1 ? 1 : kSize > 1 ? 2 : 8), strips.band);
  const Patches<Patch> reads_patches(call.source, strips, kSide * shape.stride, shape.pad);
  const Patches<Tile> reads_tiles(upstream, strips, kSide, 0);
  const int64_t most = lesser(round, strips.size) * strips.band;
  Panels patches(kPlaces, most, inputs), tiles(Tile::kOut * Tile::kOut, most, outputs);
  Panels sums(kPlaces, outputs, inputs);
  const int64_t own = reads_patches.floats() + reads_tiles.floats();
  float* memory = scratch(threads * own + patches.floats() + tiles.floats() + sums.floats());
  patches.data = memory + threads * own;
  tiles.data = patches.data + patches.floats();
  sums.data = tiles.data + tiles.floats();

#pragma omp parallel num_threads(threads)
  {
    float* mine = memory + omp_get_thread_num() * own;
    Patches<Patch> patch_reader = reads_patches.at(mine);
    Patches<Tile> tile_reader = reads_tiles.at(mine + reads_patches.floats());
    for (int64_t begin = 0; begin < strips.size; begin += round) {
      const int64_t end = lesser(begin + round, strips.size), first = strips.tiles_before(begin);
      const int64_t count = strips.tiles_before(end) - first;
#pragma omp for schedule(static)
      for (int64_t i = begin; i < end; ++i) {
        const Strip strip = strips[i];
        patch_reader.write_to(patches, strip.first - first, strip);
        tile_reader.write_to(tiles, strip.first - first, strip);
      }
#pragma omp for collapse(3) schedule(static)
      for (int place = 0; place < kPlaces; ++place) {
        for (int64_t in = 0; in < patches.blocks; ++in) {
          for (int64_t out = 0; out < tiles.blocks; ++out) {
            for (int64_t tile = 0; tile < count; tile += kBlock) {
              multiply({tiles(out, place % tiles.positions, tile), 1, tiles.pitch,
                        patches(in, place, tile), patches.pitch, sums(in, place, out * kBlock),
                        sums.pitch, lesser(kBlock, outputs - out * kBlock),
                        lesser(kBlock, count - tile), lesser(kBlock, inputs - in * kBlock),
                        begin > 0 || tile > 0});
            }
          }
        }
      }
    }
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t block = 0; block < sums.blocks; ++block) {
      for (int64_t out = 0; out < outputs; ++out) {
        for (int64_t in = block * kBlock; in < lesser(inputs, (block + 1) * kBlock); in += kLanes) {
          const float* from = sums(block, 0, out) + in % kBlock;
          float* to = call.grad.as() + out * kSize * kSize * inputs + in;
          transform<typename Method::WeightGradient>(
              [&](int y, int x) { return load(from + (y * Patch::kOut + x) * sums.plane); },
              [&](int y, int x, Vec v) {
                store_some(to + (y * kSize + x) * inputs, v, inputs - in);
              });
        }
      }
    }
  }
}

void filter_gradient(const FilterGradient& call, int threads) {
  with_method(call.geometry, [&](auto method) { sum_over_tiles<decltype(method)>(call, threads); });
}

}  // namespace
}  // namespace dualkern::layers
