// The pass over memory on a CPU. A sample is cut into tiles of pixels; a tile's gates are opened
// once and stay in cache while its channels stream by.
#pragma once

#include <omp.h>

#include "../formulas/row.h"
#include "tiling.h"
#include "transpose.h"

namespace dualkern {
namespace {

constexpr int64_t kElementsPerThread = 12288;

template <class Formula>
class CpuWalk {
 public:
  static void run(const Call& call, int threads) {
    const Tiling tiling(call);
    const int64_t chunks = call.size[kBatch] * tiling.chunks_per_sample;
    threads =
        int(larger(1, smaller(threads, smaller(chunks, tiling.elements / kElementsPerThread))));
    double* partials = Formula::kSums ? new double[chunks * kTerms] : nullptr;

    const auto work = [&](int64_t thread, int64_t team) {
      CpuWalk walk(call, tiling);
      for (int64_t i = chunks * thread / team; i < chunks * (thread + 1) / team; ++i)
        walk.chunk(i, partials);
    };
    if (threads == 1) {
      work(0, 1);
    } else {
#pragma omp parallel num_threads(threads)
      work(omp_get_thread_num(), omp_get_num_threads());
    }
    if constexpr (Formula::kSums) add_up(call, partials, chunks);
    delete[] partials;
  }

 private:
  static constexpr unsigned kLineSlots = Formula::kReads | Formula::kWrites;
  static constexpr unsigned kAllSlots =
      kLineSlots | (Formula::kGated ? kSet<kGate> : 0) | (Formula::kPulls ? kSet<kGradGate> : 0);
  // The optional slots of an ordinary call, which gets a loop of its own.
  static constexpr unsigned kUsual = Formula::kOptional & kHeadSlots;

  const Call& call;
  const Tiling& tiling;
  void (*line_loop)(const Formula&, Line&);
  void (*gate_loop)(const char*, const char*, int64_t, bool, Gates&);
  void (*gate_gradient_loop)(char*, int64_t, const Gates&);
  char* origin[kSlots];  // each slot at the tile's first pixel
  int64_t tile_pixels;
  Line line;
  Gates gates, one_gate;
  Buffer buffer[kSlots], spare;

  CpuWalk(const Call& call, const Tiling& tiling) : call(call), tiling(tiling) {
    const bool usual = !(call.present & Formula::kOptional & ~kUsual);
    with_dtypes(call, [&](auto head, auto image) {
      using Head = decltype(head);
      using Image = decltype(image);
      line_loop = usual ? run_line<Formula, Head, Image, kUsual>
                        : run_line<Formula, Head, Image, Formula::kOptional>;
      gate_loop = open_gates<Head>;
      gate_gradient_loop = write_gate_gradients<Head>;
    });
    line.prefetches = tiling.prefetches;
    line.written = call.present & Formula::kWrites;
    line.gates = tiling.along == kChannel ? &one_gate : &gates;
    line.gate_mask = tiling.along == kChannel ? 0 : -1;
  }

  void stage_in(int slot, const char* from, int64_t count) {
    gather(buffer[slot], held_dtype(call, slot), from, call.operand[slot].dtype,
           tiling.lane_stride(call, slot), count);
  }

  void stage_out(int slot, char* to, int64_t count) {
    scatter(to, call.operand[slot].dtype, tiling.lane_stride(call, slot), buffer[slot],
            held_dtype(call, slot), count);
  }

  unsigned staged_slots(int64_t count) const {
    return (count % kPack ? ~0u : tiling.staged) & ~tiling.transposed;
  }

  char* row_of_tile(int slot, int64_t channel) {
    return buffer[slot].bytes + channel * tiling.pixels * size_of(call.operand[slot].dtype);
  }

  // The part of the next tile to fetch during a line. Interleaved tiles are shared out by channel.
  const char* ahead(int slot, int64_t channel) const {
    if (!tiling.prefetches) return nullptr;
    const Operand& operand = call.operand[slot];
    const char* next =
        origin[slot] + (tiling.tiles_per_sample == 1 ? operand.stride[kBatch]
                                                     : tile_pixels * operand.stride[kWidth]);
    if (!has(tiling.transposed, slot)) return next + channel * operand.stride[kChannel];
    const int64_t head = has(tiling.packed, slot) ? slot - kX0Head : 0;
    return next + (head * call.size[kChannel] + channel) * tile_pixels * size_of(operand.dtype);
  }

  template <bool ToRows>
  void transpose_tile(unsigned slots, int64_t pixels) {
    for (slots &= tiling.transposed & ~tiling.packed; slots; slots &= slots - 1) {
      const int slot = __builtin_ctz(slots);
      const Operand& operand = call.operand[slot];
      char* rows[2 * kWideChannels];
      for (int i = 0; i < 8; ++i) rows[i] = spare.bytes;
      int count = 0;
      const int heads = has(tiling.packed, slot + 1) ? 3 : 1;
      for (int head = 0; head < heads; ++head)
        for (int c = 0; c < (head == 2 ? 1 : call.size[kChannel]); ++c)
          rows[count++] = row_of_tile(slot + head, c);
      transpose<ToRows>(operand.dtype, origin[slot], operand.stride[kWidth], rows, count, pixels);
      if (!ToRows || pixels % kPack == 0) continue;
      const int64_t size = size_of(operand.dtype);
      while (count--) memset(rows[count] + pixels * size, 0, (kPack - pixels % kPack) * size);
    }
  }

  // The whole packs of a long run go apart from its tail, so that only the tail is staged.
  static int64_t body_of(int64_t count) {
    return count < 8 * kPack ? count : count - count % kPack;
  }

  void locate(int64_t sample, int64_t row, int64_t w) {
    const int64_t d = row ? row / call.size[kHeight] : 0, h = row - d * call.size[kHeight];
    each_slot<kAllSlots>([&](auto s) {
      const int64_t* stride = call.operand[s].stride;
      origin[s] = call.operand[s].data + sample * stride[kBatch] + d * stride[kDepth] +
                  h * stride[kHeight] + w * stride[kWidth];
    });
  }

  void chunk(int64_t index, double* partials) {
    const int64_t sample = index / tiling.chunks_per_sample;
    const int64_t first = index % tiling.chunks_per_sample * tiling.tiles_per_chunk;
    const Formula formula(call, sample);
    line.read = slots_to_read(call, formula.row) & Formula::kReads;
    for (Vec& sum : line.sums) sum = Vec{};

    int64_t row = first / tiling.tiles_per_row, w = first % tiling.tiles_per_row * tiling.pixels;
    for (int64_t n = smaller(tiling.tiles_per_chunk, tiling.tiles_per_sample - first); n--;) {
      const int64_t pixels = smaller(tiling.pixels, call.size[kWidth] - w);
      const int64_t body = tiling.transposed || tiling.along == kChannel ? pixels : body_of(pixels);
      locate(sample, row, w);
      tile(formula, body);
      if (body < pixels) {
        locate(sample, row, w + body);
        tile(formula, pixels - body);
      }
      w += tiling.pixels;
      if (w >= call.size[kWidth]) w = 0, ++row;
    }
    if constexpr (Formula::kSums) {
      double* sums = partials + index * kTerms;
      for (int term = kTermX; term < kTerms; ++term) sums[term] = sum_lanes(line.sums[term]);
      formula.share(call, sample, sums);
    }
  }

  void tile(const Formula& formula, int64_t pixels) {
    tile_pixels = pixels;
    const unsigned staged = staged_slots(pixels), buffered = staged | tiling.transposed;
    transpose_tile<true>(line.read, pixels);
    if constexpr (Formula::kGated) {
      if (has(staged, kGate)) stage_in(kGate, origin[kGate], pixels);
      gate_loop(has(buffered, kGate) ? buffer[kGate].bytes : origin[kGate], ahead(kGate, 0),
                whole_packs(pixels), formula.row.signal == 0.0f, gates);
    }
    if constexpr (Formula::kPulls) memset(gates.pull, 0, whole_packs(pixels) * sizeof(float));

    if (tiling.along == kWidth)
      for (int64_t c = 0; c < call.size[kChannel]; ++c) span(formula, c, 0, pixels);
    else
      for (int64_t pixel = 0; pixel < pixels; ++pixel) channels_of(formula, pixel);

    if (Formula::kPulls && has(call.present, kGradGate)) {
      gate_gradient_loop(has(buffered, kGradGate) ? buffer[kGradGate].bytes : origin[kGradGate],
                         pixels, gates);
      if (has(staged, kGradGate)) stage_out(kGradGate, origin[kGradGate], pixels);
    }
    transpose_tile<false>(line.written, pixels);
  }

  void channels_of(const Formula& formula, int64_t pixel) {
    if constexpr (Formula::kGated) {
      store(one_gate.r, Vec{} + gates.r[pixel], Vec{} + gates.r[pixel]);
      store(one_gate.q, Vec{} + gates.q[pixel], Vec{} + gates.q[pixel]);
      store(one_gate.pull, Vec{}, Vec{});
    }
    for (int64_t c = 0, count; c < call.size[kChannel]; c += count) {
      count = body_of(smaller(kMaxLine, call.size[kChannel] - c));
      span(formula, c, pixel, count);
    }
    if constexpr (Formula::kPulls)
      gates.pull[pixel] = float(sum_lanes(load(one_gate.pull) + load(one_gate.pull + kLanes)));
  }

  // `count` elements along the lanes' axis, from the given place in the tile.
  void span(const Formula& formula, int64_t channel, int64_t pixel, int64_t count) {
    const unsigned staged = staged_slots(count);
    char* place[kSlots];
    each_slot<kLineSlots>([&](auto s) {
      const int64_t* stride = call.operand[s].stride;
      place[s] = origin[s] + channel * stride[kChannel] + pixel * stride[kWidth];
      line.data[s] = has(staged, s) ? buffer[s].bytes : place[s];
      if (has(tiling.transposed, s)) line.data[s] = row_of_tile(s, channel);
      line.ahead[s] = ahead(s, channel);
      if (has(staged & line.read, s)) stage_in(s, place[s], count);
    });
    line.count = count;
    line_loop(formula, line);
    each_slot<Formula::kWrites>([&](auto s) {
      if (has(staged & line.written, s)) stage_out(s, place[s], count);
    });
  }

  static void add_up(const Call& call, const double* partials, int64_t chunks) {
    const int64_t groups = call.per_sample ? call.size[kBatch] : 1, members = chunks / groups;
    for (int64_t group = 0; group < groups; ++group) {
      double sums[kTerms] = {};
      for (int64_t i = group * members; i < (group + 1) * members; ++i)
        for (int term = 0; term < kTerms; ++term) sums[term] += partials[i * kTerms + term];
      for (int term = 0; term < kTerms; ++term) call.loss[term][group] = float(sums[term]);
    }
  }
};

}  // namespace
}  // namespace dualkern
