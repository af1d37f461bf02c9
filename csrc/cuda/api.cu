#include "api.h"
#include "grid.cuh"

namespace dualkern::cuda {
namespace {

__global__ void probe_kernel() {}

}  // namespace

std::string obstacle(int device) {
  try {
    // Fails on an old driver, or on a card that the build has no code for.
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe_kernel));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

int64_t partial_count(const Call& call, int device) {
  return call.size[kBatch] * grid_of(call, device).blocks_per_sample * kTerms;
}

}  // namespace dualkern::cuda
