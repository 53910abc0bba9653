// Starting a kernel. Every kernel is a function object run by a grid that the card can hold at
// once, and strides over its work, so no size is limited by the grid's.
#pragma once

#include <cuda_runtime.h>

#include "core/error.h"
#include "core/numbers.h"
#include "kernels/context.h"

// Code shared with the CPU is also compiled for the host by nvcc, but never run there.
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
#define TSG_ON_DEVICE(expression) (expression)
#else
#define TSG_ON_DEVICE(expression) (0)
#endif

namespace tsg {

inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 128;

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(join("CUDA error: ", cudaGetErrorString(status)));
  }
}

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream());
}

int64_t resident_blocks();

template <class Body>
__global__ void __launch_bounds__(kBlockThreads) run_kernel(Body body) {
  body(int64_t{blockIdx.x} * kBlockThreads + threadIdx.x, int64_t{gridDim.x} * kBlockThreads);
}

// Calls `body(thread, threads)` on each thread of a grid of whole blocks, of up to `wanted`.
template <class Body>
void launch(const Context& context, int64_t wanted, Body body) {
  if (wanted <= 0) {
    return;
  }
  const auto blocks =
      static_cast<unsigned>(smaller(divide_up(wanted, kBlockThreads), resident_blocks()));
  void* arguments[] = {&body};
  check_cuda(cudaLaunchKernel(&run_kernel<Body>, dim3(blocks), dim3(kBlockThreads), arguments, 0,
                              stream_of(context)));
}

// Runs a CUB algorithm, which first says how much scratch memory it needs.
template <class Algorithm>
void run_cub(const Context& context, const Algorithm& algorithm) {
  size_t bytes = 0;
  check_cuda(algorithm(nullptr, bytes));
  const auto memory = context.scratch<char>(static_cast<int64_t>(bytes) + 1);  // never null
  check_cuda(algorithm(memory.get(), bytes));
}

}  // namespace tsg
