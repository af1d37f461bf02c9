// What the formulas share. They are templates on V: a float on CUDA, a vector of them on a CPU.
//
// A formula is a struct, built once a sample, that names the slots it uses and maps their values
// element by element. The walk of each device loads, stores and sums around it.
#pragma once

#include <math.h>

#include <type_traits>

#include "../call.h"

#ifdef __CUDACC__
#define DK_INLINE __host__ __device__ __forceinline__
#else
#define DK_INLINE inline __attribute__((always_inline))
#endif

namespace dualkern {
// Internal linkage keeps the linker from mixing copies built for different instruction sets.
namespace {

template <Slot... S>
constexpr unsigned kSet = ((1u << S) | ... | 0u);

DK_INLINE constexpr bool has(unsigned set, int slot) { return set >> slot & 1; }

template <unsigned Set, int S = 0, class Visit>
DK_INLINE void each_slot(Visit&& visit) {
  if constexpr (S < kSlots) {
    if constexpr (has(Set, S)) visit(std::integral_constant<int, S>{});
    each_slot<Set, S + 1>(visit);
  }
}

template <class Stored, class Value>
DK_INLINE Value at(const PerSample<Stored, Value>& values, int64_t sample) {
  return values.data ? values.data[sample * values.stride] + values.constant : values.constant;
}

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls visit(Head{}, Image{}) with the storage types of a common mix.
template <class Visit>
inline auto with_dtypes(const Call& call, Visit&& visit) {
  const bool full = call.image_dtype == kFloat32;
  if (call.head_dtype == kBfloat16)
    return full ? visit(Bfloat16{}, float{}) : visit(Bfloat16{}, Bfloat16{});
  if (call.head_dtype == kFloat16)
    return full ? visit(Float16{}, float{}) : visit(Float16{}, Float16{});
  return visit(float{}, float{});
}

template <class V>
struct Gate {
  V r, q;  // q = 1 − r, accurate even where it is tiny
};

// Comparisons are false for NaN, so it passes through.
template <class V>
DK_INLINE V clamp(V value, float bound) {
  const V high = bound - V{}, low = -bound - V{};
  value = high < value ? high : value;
  return low > value ? low : value;
}

// The odds against x̂. Past a logit of 80 the lesser weight is below 2e-35, and stays there.
template <class V, class Exp>
DK_INLINE V gate_odds(V logit, Exp&& exp) {
  return exp(clamp(-logit, 80.0f));
}

template <class V>
DK_INLINE Gate<V> open_gate(V odds, bool no_signal) {
  if (no_signal) return {V{} + 1.0f, V{}};
  const V r = 1.0f / (1.0f + odds);
  return {r, odds * r};
}

// `pull` is the gradient with respect to r, summed over a pixel's channels. Where it is zero, as
// under a mask, so is the result, whatever the logit.
template <class V>
DK_INLINE V gate_gradient(Gate<V> gate, V pull) {
  return pull != 0.0f ? gate.r * gate.q * pull : V{};
}

}  // namespace
}  // namespace dualkern
