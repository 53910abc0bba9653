#include <cub/device/device_scan.cuh>

#include "cuda/runtime.h"
#include "kernels/device.h"

namespace tsg {

int64_t resident_blocks() {
  int device = 0;
  int processors = 0;
  int threads = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check_cuda(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device));
  return int64_t{processors} * (threads / kBlockThreads);
}

void zero_bytes(const Context& context, void* data, int64_t bytes) {
  if (bytes > 0) {
    check_cuda(cudaMemsetAsync(data, 0, bytes, stream_of(context)));
  }
}

void copy_to_host(const Context& context, void* host, const void* device, int64_t bytes) {
  if (bytes > 0) {
    check_cuda(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
    check_cuda(cudaStreamSynchronize(stream_of(context)));
  }
}

// From pageable memory, the call returns only once the source may be freed.
void copy_to_device(const Context& context, void* device, const void* host, int64_t bytes) {
  if (bytes > 0) {
    check_cuda(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream_of(context)));
  }
}

void exclusive_scan(const Context& context, int64_t* values, int64_t count) {
  if (count > 0) {
    run_cub(context, [&](void* memory, size_t& bytes) {
      return cub::DeviceScan::ExclusiveSum(memory, bytes, values, values, count,
                                           stream_of(context));
    });
  }
}

void for_each_job(const Context& /*context*/, int64_t count,
                  const std::function<int64_t(int64_t)>& /*work*/,
                  const std::function<void(int64_t)>& job) {
  for (int64_t i = 0; i < count; ++i) {
    job(i);
  }
}

}  // namespace tsg
