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

  // With many tiles, each thread takes its own and keeps its own sums, so nothing passes between
  // cores until the end. With few, the sums are the larger part, and the threads share them out.
  const bool apart = strips.size * strips.band >= threads * greater(inputs, outputs);
  const int64_t teams = apart ? threads : 1;
  const int64_t wanted = inputs + outputs <= 2 * kBlock ? 64 : 256;  // narrow ones fit the cache
  const int64_t round = divide_up(wanted * (kSide > 1 ? 1 : kSize > 1 ? 2 : 8), strips.band);
  const Patches<Patch> reads_patches(call.source, strips, kSide * shape.stride, shape.pad);
  const Patches<Tile> reads_tiles(upstream, strips, kSide, 0);
  const int64_t most = lesser(round, divide_up(strips.size, teams)) * strips.band;
  const Panels patch_panels(kPlaces, most, inputs),
      tile_panels(Tile::kOut * Tile::kOut, most, outputs);
  const Panels sum_panels(kPlaces, outputs, inputs);
  const int64_t own = reads_patches.floats() + reads_tiles.floats();
  const int64_t a_team = sum_panels.floats() + patch_panels.floats() + tile_panels.floats();
  float* memory = scratch(teams * a_team + threads * own);

#pragma omp parallel num_threads(threads)
  {
    const int64_t thread = omp_get_thread_num(), present = omp_get_num_threads();
    const int64_t working = apart ? lesser(present, strips.size) : 1, team = apart ? thread : 0;
    const Panels sums = sum_panels.at(memory + team * a_team);
    const Panels patches = patch_panels.at(sums.data + sums.floats());
    const Panels tiles = tile_panels.at(patches.data + patches.floats());
    float* mine = memory + teams * a_team + thread * own;
    Patches<Patch> patch_reader = reads_patches.at(mine);
    Patches<Tile> tile_reader = reads_tiles.at(mine + reads_patches.floats());
    const auto in_team = [&](int64_t count, auto&& visit) {
      const int64_t member = apart ? 0 : thread, members = apart ? 1 : present;
      for (int64_t i = count * member / members; i < count * (member + 1) / members; ++i) visit(i);
      if (!apart) {
#pragma omp barrier
      }
    };

    const int64_t start = strips.size * team / working, step = most / strips.band;
    const int64_t stop = team < working ? strips.size * (team + 1) / working : start;
    for (int64_t begin = start; begin < stop; begin += step) {
      const int64_t end = lesser(begin + step, stop), first = strips.tiles_before(begin);
      const int64_t count = strips.tiles_before(end) - first;
      in_team(end - begin, [&](int64_t i) {
        const Strip strip = strips[begin + i];
        patch_reader.write_to(patches, strip.first - first, strip);
        tile_reader.write_to(tiles, strip.first - first, strip);
      });
      in_team(kPlaces * patches.blocks * tiles.blocks, [&](int64_t i) {
        const int64_t out = i % tiles.blocks, in = i / tiles.blocks % patches.blocks;
        const int64_t place = i / (tiles.blocks * patches.blocks);
        for (int64_t tile = 0; tile < count; tile += kBlock) {
          multiply({tiles(out, place % tiles.positions, tile), 1, tiles.pitch,
                    patches(in, place, tile), patches.pitch, sums(in, place, out * kBlock),
                    sums.pitch, lesser(kBlock, outputs - out * kBlock),
                    lesser(kBlock, count - tile), lesser(kBlock, inputs - in * kBlock),
                    begin > start || tile > 0});
        }
      });
    }
#pragma omp barrier
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t block = 0; block < sums.blocks; ++block) {
      for (int64_t out = 0; out < outputs; ++out) {
        for (int64_t in = block * kBlock; in < lesser(inputs, (block + 1) * kBlock); in += kLanes) {
          const float* from = sum_panels.at(memory)(block, 0, out) + in % kBlock;
          float* to = call.grad.as() + out * kSize * kSize * inputs + in;
          transform<typename Method::WeightGradient>(
              [&](int y, int x) {
                const float* sum = from + (y * Patch::kOut + x) * sums.plane;
                Vec total = load(sum);
                for (int64_t i = 1; i < working; ++i) total += load(sum + i * a_team);
                return total;
              },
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
