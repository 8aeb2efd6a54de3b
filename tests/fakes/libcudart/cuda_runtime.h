// Lets a C++ compiler build a CUDA kernel for the fake driver's streams. Its threads run one after another, so
// this shows its addressing and nothing about their concurrency.
#pragma once

#include "../runtime/runtime.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct cudaFuncAttributes {};
using cudaStream_t = fake::Stream*;
using cudaError_t = int;
constexpr cudaError_t cudaSuccess = 0, cudaErrorInvalidValue = 1;

static thread_local dim3 gridDim, blockIdx, threadIdx;

inline const char* cudaGetErrorString(cudaError_t) { return "refused by the fake runtime"; }

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return fake::enter("cudaFuncGetAttributes");
}

template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  if (int injected = fake::enter("launch")) return injected;
  if (!fake::is_stream(stream) || !grid.x || block.x > 1024) return cudaErrorInvalidValue;
  fake::count("thread_blocks", grid.x);
  fake::enqueue(stream, [=, argument = *static_cast<Argument*>(arguments[0])] {
    gridDim = grid;
    for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
      for (threadIdx.x = 0; threadIdx.x < block.x; threadIdx.x++) kernel(argument);
    }
  });
  return cudaSuccess;
}
