// Walks images in slabs of a fixed size, so that sums do not depend on the number of threads.
#pragma once

#include "lanes.h"

namespace dualkern::layers {
namespace {

// Vectors of one channel each where the images are planar, and of neighbouring channels where
// they are channels-last. Either way a run's coefficients are the same from vector to vector.
template <bool Planar>
struct Run {
  int64_t part;
  int64_t channel, channels;  // in the concatenation
  int64_t from, from_step;    // offsets in the part
  int64_t to, to_step;        // and in the concatenation
  int64_t length;             // in pixels

  DK_INLINE Vec coefficient(const float* row) const {
    return Planar ? splat(row[channel]) : load_some(row + channel, channels);
  }

  // Calls visit(from, to, lanes in use).
  template <class Visit>
  DK_INLINE void each(Visit&& visit) const {
    const int64_t whole = Planar ? length / kLanes : channels == kLanes ? length : 0;
    const int64_t all = Planar ? divide_up(length, kLanes) : length;
    int64_t i = 0, a = from, b = to;
    for (; i < whole; ++i, a += from_step, b += to_step) visit(a, b, kLanes);
    for (; i < all; ++i, a += from_step, b += to_step)
      visit(a, b, Planar ? length % kLanes : channels);
  }

  // Adds to each channel's total.
  DK_INLINE void add(double* totals, Vec sums) const {
    if constexpr (Planar)
      totals[channel] += sum_lanes(sums);
    else
      for (int lane = 0; lane < channels; ++lane) totals[channel + lane] += sums[lane];
  }
};

template <bool Planar>
struct Slabs {
  // A run is short enough for float32 sums, and channels-last for its pixels to stay in cache.
  static constexpr int64_t kRun = Planar ? 32 * kLanes : 16, kSlab = Planar ? 4096 : 256;
  const Norm& norm;
  const int64_t channels = channels_of(norm.parts), count = divide_up(norm.pixels, kSlab);

  template <class Visit>
  DK_INLINE void each_run(int64_t sample, int64_t slab, Visit&& visit) const {
    const int64_t pixels = norm.pixels, end = lesser(pixels, (slab + 1) * kSlab);
    const auto each_part = [&](auto&& within) {
      int64_t before = 0;
      for (int64_t part = 0; part < int64_t(norm.parts.size()); ++part) {
        within(part, before, norm.parts[part].channels);
        before += norm.parts[part].channels;
      }
    };
    if constexpr (Planar) {
      each_part([&](int64_t part, int64_t before, int64_t own) {
        for (int64_t c = 0; c < own; ++c) {
          for (int64_t p = slab * kSlab; p < end; p += kRun) {
            visit(Run<true>{part, before + c, 1, (sample * own + c) * pixels + p, kLanes,
                            (sample * channels + before + c) * pixels + p, kLanes,
                            lesser(kRun, end - p)});
          }
        }
      });
    } else {
      for (int64_t p = slab * kSlab; p < end; p += kRun) {
        each_part([&](int64_t part, int64_t before, int64_t own) {
          const int64_t pixel = sample * pixels + p;
          for (int64_t c = 0; c < own; c += kLanes) {
            visit(Run<false>{part, before + c, lesser(kLanes, own - c), pixel * own + c, own,
                             pixel * channels + before + c, channels, lesser(kRun, end - p)});
          }
        });
      }
    }
  }
};

}  // namespace
}  // namespace dualkern::layers
