#pragma once

#include <string>
#include <vector>

#include "../call.h"

namespace dualkern::cpu {

// The instruction sets that this processor runs, fastest first. The first is used by default.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

void step(const Call& call, bool backward, int threads);
void loss(const Call& call, bool backward, int threads);

}  // namespace dualkern::cpu
