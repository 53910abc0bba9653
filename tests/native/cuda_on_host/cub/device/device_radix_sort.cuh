// A host stand-in for CUB's sort: stable, on the given bits alone, into the other buffer.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  T* d_buffers[2];
  int selector = 0;

  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* memory, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int count, int begin_bit, int end_bit,
                               cudaStream_t /*stream*/) {
    if (memory == nullptr) {
      bytes = 1;
      return cudaSuccess;
    }
    // As many as CUB's takes for a large input: a histogram, its scan, and a pass for each byte.
    cuda_on_host::count(cuda_on_host::kLaunches, 2 + (end_bit - begin_bit + 7) / 8);
    const auto digits = [&](int i) {
      return (keys.Current()[i] & ((uint64_t{1} << end_bit) - 1)) >> begin_bit;
    };
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, digits);
    for (int i = 0; i < count; ++i) {
      keys.Alternate()[i] = keys.Current()[order[i]];
      values.Alternate()[i] = values.Current()[order[i]];
    }
    keys.selector ^= 1;
    values.selector ^= 1;
    return cuda_on_host::last_error;  // as CUB peeks at it after each launch
  }
};

}  // namespace cub
