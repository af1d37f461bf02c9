// Which formula serves a call. `Walk<Formula>::run` is a device's pass over memory.
#pragma once

#include "loss.h"
#include "step.h"

namespace dualkern {
namespace {

template <template <class> class Walk, class Where>
void walk_step(const Call& call, bool backward, Where where) {
  const bool dual = has(call.present, kGate);
  if (backward)
    (dual ? Walk<StepBackward<true>>::run : Walk<StepBackward<false>>::run)(call, where);
  else if (call.row)
    (dual ? Walk<SolverStep<true>>::run : Walk<SolverStep<false>>::run)(call, where);
  else
    (dual ? Walk<Step<true>>::run : Walk<Step<false>>::run)(call, where);
}

template <template <class> class Walk, class Where>
void walk_loss(const Call& call, bool backward, Where where) {
  if (backward)
    Walk<LossBackward>::run(call, where);
  else
    (has(call.present, kResult) ? Walk<Loss<true>>::run : Walk<Loss<false>>::run)(call, where);
}

}  // namespace
}  // namespace dualkern
