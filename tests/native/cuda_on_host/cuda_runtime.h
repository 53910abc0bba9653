// Just enough of CUDA to run our kernels and their launch code, unchanged, on host threads.
//
// ThreadSanitizer knows each CUDA thread as a thread, and all blocks run at once, so it sees races
// within and between blocks. The "card" holds two blocks, so most inputs outgrow the grid.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorStreamCaptureUnsupported };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
inline constexpr unsigned cudaOccupancyDefault = 0;
using cudaStream_t = struct CUstream_st*;

struct dim3 {
  unsigned x;
  explicit constexpr dim3(unsigned size = 1) : x(size) {}
};

inline thread_local dim3 threadIdx, blockIdx, gridDim;

namespace cuda_on_host {

inline constexpr int kBlocks = 2;
inline constexpr int kThreadsPerBlock = 128;

enum Counter { kLaunches, kWaits, kUploads };

// What a test may make the card pretend. On a larger card, the two blocks do the others' work too,
// which every kernel allows, as it strides by the grid.
struct Pretence {
  int processors = kBlocks;
  bool is_capturing = false;
};

inline Pretence pretence;
inline std::vector<unsigned> grids;  // of the launches on a larger card
inline thread_local cudaError_t last_error = cudaSuccess;

void count(Counter counter, int64_t more);
void run_grid(unsigned blocks, const std::function<void()>& kernel);
void* shared_memory(size_t bytes);
uint64_t exchange(uint64_t value, int lane_mask);

template <class T>
T* shared_array(size_t count) {
  return static_cast<T*>(shared_memory(count * sizeof(T)));
}

}  // namespace cuda_on_host

void __syncthreads();
void __syncwarp();

template <class T>
T __shfl_xor_sync(unsigned /*lanes*/, T value, int lane_mask) {
  uint64_t word = 0;
  memcpy(&word, &value, sizeof(T));
  word = cuda_on_host::exchange(word, lane_mask);
  memcpy(&value, &word, sizeof(T));
  return value;
}

inline unsigned long long atomicAdd(unsigned long long* target, unsigned long long value) {
  return __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
}

inline unsigned long long atomicCAS(unsigned long long* target, unsigned long long expected,
                                    unsigned long long value) {
  __atomic_compare_exchange_n(target, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

inline long long atomicMax(long long* target, long long value) {
  long long seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(target, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return seen;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t /*stream*/) {
  static_assert(sizeof(Argument) <= 4096, "past CUDA's limit on a kernel's arguments");
  if (grid.x == 0 || int(grid.x) > cuda_on_host::pretence.processors ||
      block.x != cuda_on_host::kThreadsPerBlock) {
    return cudaErrorInvalidConfiguration;
  }
  cuda_on_host::count(cuda_on_host::kLaunches, 1);
  if (cuda_on_host::pretence.processors > cuda_on_host::kBlocks) {
    cuda_on_host::grids.push_back(grid.x);
  }
  cuda_on_host::run_grid(std::min<unsigned>(grid.x, cuda_on_host::kBlocks),
                         [&] { kernel(*static_cast<Argument*>(arguments[0])); });
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorStreamCaptureUnsupported
             ? "operation not permitted when stream is capturing"
             : "invalid configuration argument";
}

inline cudaError_t cudaGetLastError() {
  return std::exchange(cuda_on_host::last_error, cudaSuccess);
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/,
                                          int /*device*/) {
  *value = cuda_on_host::pretence.processors;
  return cudaSuccess;
}

inline cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* /*kernel*/, int /*threads*/, size_t /*shared*/, unsigned /*flags*/) {
  *blocks = 1;
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t /*stream*/) {
  memset(data, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t /*stream*/) {
  cuda_on_host::count(cuda_on_host::kUploads, kind == cudaMemcpyHostToDevice ? 1 : 0);
  memcpy(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) {
  if (cuda_on_host::pretence.is_capturing) {
    return cuda_on_host::last_error = cudaErrorStreamCaptureUnsupported;
  }
  cuda_on_host::count(cuda_on_host::kWaits, 1);
  return cudaSuccess;
}
