// Runs a shipped CUDA kernel on the CPU, one thread after another. The last goes first, so that a thread which builds on
// its predecessor's result gets no help from the order.
#include <math.h>

#define __device__
#define __global__
#define __launch_bounds__(...)
static thread_local struct { int x, y, z; } blockIdx, blockDim, threadIdx;

#include KERNEL_SOURCE

extern "C" void launch(void (*kernel)(const Argument&), const Argument* given, int blocks, int rows, int layers,
                       int threads) {
  const Argument argument = *given;
  blockDim.x = threads;
  for (blockIdx.z = layers; blockIdx.z--;)
    for (blockIdx.y = rows; blockIdx.y--;)
      for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = threads; threadIdx.x--;) kernel(argument);
}
