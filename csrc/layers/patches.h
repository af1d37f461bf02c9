// Cuts images into patches and lays them out for the matrix products. Concatenation, padding,
// upsampling, the norm and SiLU all happen on the way.
#pragma once

#include "matmul.h"
#include "winograd.h"

namespace dualkern::layers {
namespace {

// A few tiles side by side. `first` counts the tiles before them.
struct Strip {
  int64_t sample, row, column, count, first;
};

// Strips go down a band of columns before moving right, so each shares rows with the last.
struct Strips {
  int64_t rows, columns, bands, band, size;

  Strips(int64_t batch, int64_t height, int64_t width, int tile)
      : rows(divide_up(height, tile)),
        columns(divide_up(width, tile)),
        bands(divide_up(columns * tile, 32)),
        band(divide_up(columns, bands)),
        size(batch * bands * rows) {}

  Strip operator[](int64_t index) const {
    const int64_t sample = index / (bands * rows), column = index / rows % bands * band;
    const int64_t row = index % rows, count = lesser(band, columns - column);
    return {sample, row, column, count, (sample * columns + column) * rows + row * count};
  }

  int64_t tiles_before(int64_t index) const { return (*this)[index].first; }
};

// A matrix of tiles × channels for each block of channels and each position in a tile.
struct Panels {
  float* data;
  int64_t positions, pitch, plane, blocks;

  Panels(int64_t positions, int64_t tiles, int64_t channels)
      : data(nullptr),
        positions(positions),
        pitch(lesser(kBlock, round_up(channels, kLanes))),
        plane(round_up(tiles * pitch, 32) + 16),  // an odd number of lines spreads over the cache
        blocks(divide_up(channels, kBlock)) {}

  int64_t floats() const { return blocks * positions * plane; }

  Panels at(float* memory) const {
    Panels placed = *this;
    placed.data = memory;
    return placed;
  }

  float* operator()(int64_t block, int64_t position, int64_t tile = 0) const {
    return data + (block * positions + position) * plane + tile * pitch;
  }
};

// One thread's reader. Matrix transforms each patch, and patches are `step` pixels apart.
template <class Matrix>
class Patches {
  static constexpr int kWindow = Matrix::kIn;

 public:
  Patches(const Source& source, const Strips& strips, int64_t step, int64_t pad)
      : source_(source),
        channels_(channels_of(source.parts)),
        pitch_(round_up(channels_, kLanes)),
        line_(round_up(((strips.band - 1) * step + kWindow) * pitch_, 32) + 16),
        step_(step),
        pad_(pad) {}

  int64_t floats() const { return kWindow * line_; }

  Patches at(float* memory) const {
    Patches placed = *this;
    placed.lines_ = memory;
    return placed;
  }

  void write_to(const Panels& panels, int64_t tile, const Strip& strip) {
    const bool follows =
        strip.sample == last_.sample && strip.column == last_.column && strip.row == last_.row + 1;
    last_ = strip;
    const float* lines[kWindow];
    for (int i = 0; i < kWindow; ++i) {
      const int64_t y = strip.row * step_ + i;
      float* line = lines_ + y % kWindow * line_;
      if (!follows || i + step_ >= kWindow) stage(line, strip, y - pad_);
      lines[i] = line;
    }
    const int64_t pitch = pitch_, plane = panels.plane;
    for (int64_t block = 0; block < panels.blocks; ++block) {
      const int64_t width = lesser(kBlock, pitch - block * kBlock);
      for (int64_t i = 0; i < strip.count; ++i) {
        for (int64_t c = 0; c < width; c += kLanes) {
          const int64_t from = i * step_ * pitch + block * kBlock + c;
          float* to = panels(block, 0, tile + i) + c;
          transform<Matrix>([&](int y, int x) { return load(lines[y] + from + x * pitch); },
                            [&](int, int, Vec value) { write(to, value), to += plane; });
        }
      }
    }
  }

 private:
  void stage(float* line, const Strip& strip, int64_t y) const {
    const int up = source_.upsample;
    const int64_t left = strip.column * step_ - pad_, count = (strip.count - 1) * step_ + kWindow;
    const bool inside = y >= 0 && y < source_.height << up;
    const int64_t row = (strip.sample * source_.height + (y >> up)) * source_.width;
    const int64_t channels = channels_, pitch = pitch_, width = source_.width << up;
    const float* table = source_.table.as();
    if (table) table += strip.sample * kCoefficients * channels;
    const bool silu = source_.silu;

    const int64_t begin = inside ? greater(0, -left) : count;
    const int64_t end = inside ? greater(begin, lesser(count, width - left)) : count;
    memset(line, 0, begin * pitch * sizeof(float));
    memset(line + end * pitch, 0, (count - end) * pitch * sizeof(float));
    if (channels < pitch)
      for (int64_t x = begin; x < end; ++x) write(line + (x + 1) * pitch - kLanes, Vec{});

    int64_t at = 0;
    for (const Part part : source_.parts) {
      const auto copy = [&](int64_t c, int64_t some) DK_ALWAYS {
        const auto of = [&](int i) {
          return table ? load_some(table + i * channels + at + c, some) : Vec{};
        };
        const Vec center = of(kCenter), slope = of(kSlope), offset = of(kOffset);
        const float* from = part.data.as() + row * part.channels + c;
        for (int64_t x = begin; x < end; ++x) {
          const float* pixel = from + ((left + x) >> up) * part.channels;
          __builtin_prefetch(pixel + (width >> up) * part.channels, 0, 2);  // the next row
          Vec value = load_some(pixel, some);
          if (table) value = (value - center) * slope + offset;
          if (silu) value *= sigmoid(value);
          store_some(line + x * pitch + at + c, value, some);
        }
      };
      int64_t c = 0;
      for (; c + kLanes <= part.channels; c += kLanes) copy(c, kLanes);
      if (c < part.channels) copy(c, part.channels - c);
      at += part.channels;
    }
  }

  const Source& source_;
  const int64_t channels_, pitch_, line_, step_, pad_;
  float* lines_ = nullptr;  // the last kWindow rows, in a ring
  Strip last_ = {-1, 0, 0, 0, 0};
};

}  // namespace
}  // namespace dualkern::layers
