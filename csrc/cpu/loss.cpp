// Compiled once for each instruction set, which DK_ISA names.
#include "../formulas/select.h"
#include "walk.h"

namespace dualkern::cpu::DK_ISA {

void loss(const Call& call, bool backward, int threads) {
  walk_loss<CpuWalk>(call, backward, threads);
}

}  // namespace dualkern::cpu::DK_ISA
