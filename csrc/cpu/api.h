#pragma once

#include <string>
#include <vector>

#include "../call.h"
#include "../layers/layers.h"

namespace dualkern::cpu {

// The instruction sets that this processor runs, fastest first. The first is used by default.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

// Whether every timestep is in range, and noise is there if a step needs it.
bool timesteps_are_sound(const Call& call);

void step(const Call& call, bool backward, int threads);
void loss(const Call& call, bool backward, int threads);
const layers::Kernels& layers();

// Faulting in fresh memory 4 KiB at a time costs more than filling it.
constexpr int64_t kHugePage = 2 << 20;
void ask_for_huge_pages(uintptr_t begin, int64_t bytes);

}  // namespace dualkern::cpu
