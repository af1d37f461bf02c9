// The inner loops: a formula along dense runs of whole packs.
#pragma once

#include "vector.h"

namespace dualkern {
namespace {

constexpr int kMaxLine = 1024;

// The gates of a tile's pixels, and what the formula sums up for each.
struct alignas(64) Gates {
  float r[kMaxLine], q[kMaxLine], pull[kMaxLine];
};

struct Line {
  char* data[kSlots];
  const char* ahead[kSlots];  // what the next tile will read, fetched while this one computes
  bool prefetches;
  unsigned read, written;
  int64_t count;
  Gates* gates;
  int64_t gate_mask;  // all ones, or 0 where the line is one pixel's channels: one pack serves
  Vec sums[kTerms];
};

template <int S, class Head, class Image>
using Stored =
    std::conditional_t<S == kMask, float, std::conditional_t<has(kHeadSlots, S), Head, Image>>;

// `Optional` lists the optional slots that may be in use; the rest cost nothing.
template <class Formula, class Head, class Image, unsigned Optional>
__attribute__((flatten)) void run_line(const Formula& shared, Line& line) {
  constexpr unsigned kAlways = ~Formula::kOptional;
  // Local copies: the stores below could otherwise alias them.
  const Formula formula = shared;
  const unsigned read = (line.read & Optional) | (Formula::kReads & kAlways);
  const unsigned written = (line.written & Optional) | (Formula::kWrites & kAlways);
  const int64_t count = line.count, gate_mask = line.gate_mask;
  const bool prefetches = line.prefetches;
  Gates& gates = *line.gates;
  char* data[kSlots];
  each_slot<Formula::kReads | Formula::kWrites>([&](auto s) { data[s] = line.data[s]; });
  const char* ahead[kSlots];
  each_slot<Formula::kReads & kAlways>([&](auto s) { ahead[s] = line.ahead[s]; });
  Vec sums[kParts][kTerms] = {};

  for (int64_t i = 0; i < count; i += kPack) {
    Vec value[kParts][kSlots], pull[kParts];
    const int64_t pixel = i & gate_mask;
    each_slot<Formula::kReads>([&](auto s) {
      const auto* from = reinterpret_cast<Stored<s, Head, Image>*>(data[s]);
      if (has(kAlways, s) && prefetches) __builtin_prefetch(ahead[s] + i * sizeof *from, 0, 2);
      value[0][s] = has(read, s) ? load(from + i) : Vec{};
      value[1][s] = has(read, s) ? load(from + i + kLanes) : Vec{};
    });
    const auto apply = [&](int part) {
      const int64_t lane = pixel + part * kLanes;
      Gate<Vec> gate{};
      if constexpr (Formula::kGated) gate = {load(gates.r + lane), load(gates.q + lane)};
      if constexpr (Formula::kPulls) pull[part] = load(gates.pull + lane);
      formula.apply(value[part], read, gate, pull[part], sums[part]);
    };
    apply(0);
    apply(1);
    if constexpr (Formula::kPulls) store(gates.pull + pixel, pull[0], pull[1]);
    each_slot<Formula::kWrites>([&](auto s) {
      auto* to = reinterpret_cast<Stored<s, Head, Image>*>(data[s]);
      if (has(written, s)) store(to + i, value[0][s], value[1][s]);
    });
  }
  if constexpr (Formula::kSums) {
    // Written out: indexed by a variable, the sums would live in memory and not in registers.
    line.sums[kTermX] += sums[0][kTermX] + sums[1][kTermX];
    line.sums[kTermEps] += sums[0][kTermEps] + sums[1][kTermEps];
    line.sums[kTermMu] += sums[0][kTermMu] + sums[1][kTermMu];
  }
}

template <class Head>
void open_gates(const char* logits, const char* ahead, int64_t count, bool no_signal,
                Gates& gates) {
  // Two short loops overlap their iterations better than one long one.
  for (int64_t i = 0; i < count; i += kPack) {
    const Head* from = reinterpret_cast<const Head*>(logits) + i;
    if (ahead) __builtin_prefetch(ahead + i * sizeof *from, 0, 2);
    const auto exp = [](Vec x) { return bounded_exp(x); };
    store(gates.q + i, gate_odds(load(from), exp), gate_odds(load(from + kLanes), exp));
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    const Gate<Vec> gate = open_gate(load(gates.q + i), no_signal);
    write(gates.r + i, gate.r);
    write(gates.q + i, gate.q);
  }
}

template <class Head>
void write_gate_gradients(char* to, int64_t count, const Gates& gates) {
  const auto gradient = [&](int64_t i) {
    return gate_gradient<Vec>({load(gates.r + i), load(gates.q + i)}, load(gates.pull + i));
  };
  for (int64_t i = 0; i < count; i += kPack)
    store(reinterpret_cast<Head*>(to) + i, gradient(i), gradient(i + kLanes));
}

}  // namespace
}  // namespace dualkern
