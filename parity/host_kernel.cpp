// Runs a shipped CUDA kernel on the CPU, one thread after another.
#include <math.h>

#define __device__
#define __global__
static thread_local struct { int x, y, z; } blockIdx, blockDim, threadIdx;

#include KERNEL_SOURCE

extern "C" void launch(const Jobs* jobs, int blocks, int job_count, int layers, int threads) {
  blockDim.x = threads;
  for (blockIdx.z = 0; blockIdx.z < layers; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < job_count; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) run(*jobs);
}
