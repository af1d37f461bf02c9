#include "../formulas/select.h"
#include "api.h"
#include "walk.cuh"

namespace dualkern::cuda {

void loss(const Call& call, bool backward, Place place) {
  walk_loss<CudaWalk>(call, backward, place);
}

}  // namespace dualkern::cuda
