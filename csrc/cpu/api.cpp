// Picks the instruction set at run time. This file itself is built for the oldest one.
#include "api.h"

#include <sys/mman.h>

#include <stdexcept>

#include "../formulas/row.h"

namespace dualkern::cpu {

using Entry = void(const Call&, bool backward, int threads);

namespace baseline {
Entry step, loss;
extern const layers::Kernels layer_kernels;
}
namespace avx2 {
Entry step, loss;
extern const layers::Kernels layer_kernels;
}
namespace avx512 {
Entry step, loss;
extern const layers::Kernels layer_kernels;
}

namespace {

struct InstructionSet {
  const char* name;
  Entry *step, *loss;
  const layers::Kernels* layers;
};

std::vector<InstructionSet> find_usable() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    sets.push_back({"AVX-512", avx512::step, avx512::loss, &avx512::layer_kernels});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"AVX2", avx2::step, avx2::loss, &avx2::layer_kernels});
  sets.push_back({"SSE2", baseline::step, baseline::loss, &baseline::layer_kernels});
#elif defined(__aarch64__)
  sets.push_back({"NEON", baseline::step, baseline::loss, &baseline::layer_kernels});
#else
  sets.push_back({"portable", baseline::step, baseline::loss, &baseline::layer_kernels});
#endif
  return sets;
}

const std::vector<InstructionSet> usable = find_usable();
const InstructionSet* chosen = &usable.front();

void prepare_outputs(const Call& call, bool backward) {
  for (int slot = backward ? kGradX0Head : kResult; slot < kSlots; ++slot) {
    const Operand& output = call.operand[slot];
    int64_t bytes = 0;
    for (int axis = 0; axis < kAxes; ++axis) bytes += (call.size[axis] - 1) * output.stride[axis];
    if (bytes >= 2 * kHugePage) ask_for_huge_pages(reinterpret_cast<uintptr_t>(output.data), bytes);
  }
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

const layers::Kernels& layers() { return *chosen->layers; }

void ask_for_huge_pages([[maybe_unused]] uintptr_t begin, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage, end = (begin + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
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
  prepare_outputs(call, backward);
  chosen->step(call, backward, threads);
}

void loss(const Call& call, bool backward, int threads) {
  prepare_outputs(call, backward);
  chosen->loss(call, backward, threads);
}

}  // namespace dualkern::cpu
