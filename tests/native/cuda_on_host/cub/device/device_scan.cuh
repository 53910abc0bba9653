// A host stand-in for CUB's scan, with its two-call protocol.
#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

struct DeviceScan {
  template <class T>
  static cudaError_t ExclusiveSum(void* memory, size_t& bytes, const T* in, T* out, int64_t count,
                                  cudaStream_t /*stream*/) {
    if (memory == nullptr) {
      bytes = 1;
    } else {
      cuda_on_host::count(cuda_on_host::kLaunches, 2);  // as CUB's has
      std::exclusive_scan(in, in + count, out, T{0});
    }
    return cuda_on_host::last_error;  // as CUB peeks at it after each launch
  }
};

}  // namespace cub
