// Launching on the caller's device and stream, with every error checked.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "api.h"

namespace dualkern::cuda {

constexpr int kWarp = 32, kThreads = 128;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  int device_, previous_ = 0;
};

// The grid has one axis: the other two stop at 65,535.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, Place place,
            const Arguments&... arguments) {
  if (blocks > INT32_MAX) throw std::invalid_argument("the batch is too large for one launch");
  const DeviceGuard guard(place.device);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = reinterpret_cast<cudaStream_t>(place.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace dualkern::cuda
