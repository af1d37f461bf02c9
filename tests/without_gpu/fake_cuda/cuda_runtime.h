// Just enough of CUDA to run the .cu kernels on the host. A block's threads are fibers that switch
// only at barriers, so a missing barrier gives a wrong result and a divergent one an error.
#pragma once

#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <stdexcept>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline dim3 threadIdx, blockIdx;

enum cudaError_t { cudaSuccess };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }
// One processor, so that small tests reach the code for large calls.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 1, cudaSuccess;
}

namespace fake {

constexpr unsigned kMaxThreads = 256;

struct Barrier {
  unsigned arrived, generation;
};

inline struct Block {
  ucontext_t scheduler, thread[kMaxThreads];
  alignas(64) char stack[kMaxThreads][32768];
  bool finished[kMaxThreads];
  double offered[2][kMaxThreads];
  Barrier all, warp[kMaxThreads / 32];
  unsigned size;
  uint64_t progress;
} block;
inline std::function<void()> kernel;

inline void wait(Barrier& barrier, unsigned threads) {
  const unsigned generation = barrier.generation;
  ++block.progress;
  if (++barrier.arrived == threads) barrier = {0, generation + 1};
  while (barrier.generation == generation)
    swapcontext(&block.thread[threadIdx.x], &block.scheduler);
}

inline void run_thread() {
  kernel();
  block.finished[threadIdx.x] = true;
  ++block.progress;
}

inline void run_block() {
  for (unsigned i = 0; i < block.size; ++i) {
    getcontext(&block.thread[i]);
    block.thread[i].uc_stack = {block.stack[i], 0, sizeof block.stack[i]};
    block.thread[i].uc_link = &block.scheduler;
    block.finished[i] = false;
    makecontext(&block.thread[i], run_thread, 0);
  }
  for (bool running = true; running;) {
    const uint64_t before = block.progress;
    running = false;
    for (unsigned turn = 0; turn < block.size; ++turn) {
      // Alternate blocks run backwards, so that no kernel can count on an order.
      threadIdx.x = blockIdx.x % 2 ? turn : block.size - 1 - turn;
      if (block.finished[threadIdx.x]) continue;
      running = true;
      swapcontext(&block.scheduler, &block.thread[threadIdx.x]);
    }
    if (running && block.progress == before) throw std::logic_error("a barrier is never reached");
  }
}

}  // namespace fake

inline void __syncthreads() { fake::wait(fake::block.all, fake::block.size); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  fake::Barrier& warp = fake::block.warp[threadIdx.x / 32];
  double* offered = fake::block.offered[warp.generation % 2];
  offered[threadIdx.x] = value;
  fake::wait(warp, 32);
  return T(offered[threadIdx.x ^ distance]);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  fake::kernel = [&] { kernel(arguments...); };
  fake::block.size = config->blockDim.x;
  for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) fake::run_block();
  return cudaSuccess;
}
