// Launches kernels. Every kernel is a function object with a grid-stride loop, so the grid limits
// no size. One launch runs several objects of the same type, such as one for each table.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "core/error.h"
#include "core/views.h"
#include "cuda/queue.h"

// Code shared with the CPU is also compiled for the host by nvcc, but never run there.
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
#define TSG_ON_DEVICE(expression) (expression)
#else
#define TSG_ON_DEVICE(expression) (0)
#endif

namespace tsg {

inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 128;

// The most bytes of kernel arguments that every CUDA version allows. A CUDA graph captures the
// arguments, and they need no separate copy from host memory.
inline constexpr size_t kArgumentBytes = 4096;

// Throws unless the call has succeeded.
void check_cuda(cudaError_t status);

// How many blocks of this kernel the current device holds at once, given its registers.
int64_t resident_blocks(const void* kernel);

// The function objects of one launch. Their blocks are numbered consecutively, and the grid's
// blocks stride over those numbers. The objects are stored as bytes, because a lambda can be
// neither assigned nor left unconstructed.
template <class Body>
struct Batch {
  static constexpr int kCapacity = (kArgumentBytes - 32) / (sizeof(Body) + sizeof(int32_t));
  static_assert(kCapacity > 0);

  int32_t count;
  int32_t first_block[kCapacity + 1];
  alignas(Body) char bodies[kCapacity][sizeof(Body)];
};

// The launch bounds give a minimum of one block. Without it, ptxas spills registers to fit more
// blocks on a multiprocessor.
template <class Body>
__global__ void __launch_bounds__(kBlockThreads, 1)
    run_kernel(const __grid_constant__ Batch<Body> batch) {
  int job = 0;
  for (auto block = int32_t(blockIdx.x); block < batch.first_block[batch.count];
       block += int32_t(gridDim.x)) {
    while (batch.first_block[job + 1] <= block) {
      ++job;
    }
    const int64_t first = batch.first_block[job];
    reinterpret_cast<const Body&>(batch.bodies[job])(
        (block - first) * kBlockThreads + threadIdx.x,
        (batch.first_block[job + 1] - first) * kBlockThreads);
  }
}

template <class Body>
struct Launch {
  int64_t blocks;
  Body body;

  static void start(const Context& context, StepItems items) {
    const int64_t resident = resident_blocks(reinterpret_cast<const void*>(&run_kernel<Body>));
    while (!items.empty()) {
      Batch<Body> batch{};
      batch.count = int32_t(smaller<size_t>(items.size(), batch.kCapacity));
      for (int i = 0; i < batch.count; ++i) {
        const auto& [blocks, body] = *static_cast<const Launch*>(items[i].get());
        batch.first_block[i + 1] = batch.first_block[i] + int32_t(smaller(blocks, resident));
        memcpy(batch.bodies[i], static_cast<const void*>(&body), sizeof(Body));
      }
      const dim3 grid(unsigned(smaller<int64_t>(batch.first_block[batch.count], resident)));
      void* arguments[] = {&batch};
      check_cuda(cudaLaunchKernel(&run_kernel<Body>, grid, dim3(kBlockThreads), arguments, 0,
                                  stream_of(context)));
      items = items.subspan(batch.count);
    }
  }
};

// Calls `body(thread, threads)` on each of `wanted` threads, rounded up to whole blocks. There are
// fewer threads if the device cannot hold that many at once, so `body` must stride over its work.
template <class Body>
void launch(const Context& context, int64_t wanted, const Body& body) {
  if (wanted > 0) {
    submit(context, Launch<Body>::start,
           std::make_shared<Launch<Body>>(Launch<Body>{divide_up(wanted, kBlockThreads), body}));
  }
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
