#include "../formulas/select.h"
#include "api.h"
#include "walk.cuh"

namespace dualkern::cuda {

void step(const Call& call, bool backward, Place place) {
  walk_step<CudaWalk>(call, backward, place);
}

}  // namespace dualkern::cuda
