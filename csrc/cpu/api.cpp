// Picks the instruction set at run time. This file itself is built for the oldest one.
#include "api.h"

#include <sys/mman.h>

#include <stdexcept>

#include "../formulas/row.h"

namespace dualkern::cpu {

using Entry = void(const Call&, bool backward, int threads);

namespace baseline {
Entry step, loss;
}
namespace avx2 {
Entry step, loss;
}
namespace avx512 {
Entry step, loss;
}

namespace {

struct InstructionSet {
  const char* name;
  Entry *step, *loss;
};

std::vector<InstructionSet> find_usable() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    sets.push_back({"AVX-512", avx512::step, avx512::loss});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"AVX2", avx2::step, avx2::loss});
  sets.push_back({"SSE2", baseline::step, baseline::loss});
#elif defined(__aarch64__)
  sets.push_back({"NEON", baseline::step, baseline::loss});
#else
  sets.push_back({"portable", baseline::step, baseline::loss});
#endif
  return sets;
}

const std::vector<InstructionSet> usable = find_usable();
const InstructionSet* chosen = &usable.front();

// Faulting in a fresh output 4 KiB at a time costs more than computing it.
void ask_for_huge_pages([[maybe_unused]] const Call& call, [[maybe_unused]] bool backward) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  for (int slot = backward ? kGradX0Head : kResult; slot < kSlots; ++slot) {
    const Operand& output = call.operand[slot];
    uintptr_t begin = reinterpret_cast<uintptr_t>(output.data), end = begin;
    for (int axis = 0; axis < kAxes; ++axis) end += (call.size[axis] - 1) * output.stride[axis];
    if (end - begin < 2 * kHugePage) continue;
    begin = (begin + kHugePage - 1) & ~(kHugePage - 1);
    madvise(reinterpret_cast<void*>(begin), (end & ~(kHugePage - 1)) - begin, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : usable) names.push_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : usable) {
    if (name != set.name) continue;
    chosen = &set;
    return;
  }
  throw std::invalid_argument("this processor does not run " + name);
}

bool timesteps_are_sound(const Call& call) {
  const bool lacks_noise = has(call.present, kResult) && !has(call.present, kStepNoise);
  for (int64_t sample = 0; sample < call.size[kBatch]; ++sample) {
    const Row row = row_of(call, sample);
    if (isnan(row.signal) || (lacks_noise && row.noise != 0.0f)) return false;
  }
  return true;
}

void step(const Call& call, bool backward, int threads) {
  ask_for_huge_pages(call, backward);
  chosen->step(call, backward, threads);
}

void loss(const Call& call, bool backward, int threads) {
  ask_for_huge_pages(call, backward);
  chosen->loss(call, backward, threads);
}

}  // namespace dualkern::cpu
