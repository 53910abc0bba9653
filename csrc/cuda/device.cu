#include <cub/device/device_scan.cuh>
#include <map>

#include "cuda/launch.h"
#include "device/device.h"

namespace tsg {
namespace {

// A host-to-device copy whose bytes are a kernel argument, so that a CUDA graph can capture them.
template <int kBytes>
struct InlineBytes {
  static constexpr int kCapacity = kBytes;
  char* target;
  int64_t size;
  char bytes[kBytes];

  __device__ void operator()(int64_t thread, int64_t threads) const {
    for (int64_t i = thread; i < size; i += threads) {
      target[i] = bytes[i];
    }
  }
};

// The small size lets the copies of several jobs fit into one launch's arguments.
using SmallInlineBytes = InlineBytes<256>;
using LargeInlineBytes = InlineBytes<kArgumentBytes - 64>;

// A larger copy would take too many launches, so it uses cudaMemcpyAsync. Descriptions of tables
// stay below this size.
constexpr int64_t kMostByValue = 1 << 20;

template <class Kind>
void send(const Context& context, char* device, const char* host, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += Kind::kCapacity) {
    Kind copy{device + done, smaller<int64_t>(bytes - done, Kind::kCapacity), {}};
    memcpy(copy.bytes, host + done, copy.size);
    launch(context, kBlockThreads, copy);
  }
}

struct Words {
  int64_t* data;
  int64_t count;
};

const Words& words_in(const std::shared_ptr<void>& item) {
  return *static_cast<const Words*>(item.get());
}

// Sets `to[i] = from[i] - *base`. A null `from` or `base` counts as zeros.
void copy_words(const Context& context, const int64_t* from, const int64_t* base, Words to) {
  for_each(context, to.count, [=] __device__(int64_t i) {
    to.data[i] = (from != nullptr ? from[i] : 0) - (base != nullptr ? *base : 0);
  });
}

// The memsets of many jobs become one launch.
void start_zeroing(const Context& context, StepItems items) {
  constexpr size_t kMostMemsets = 3;
  if (items.size() > kMostMemsets) {
    return for_each_part(context, std::ssize(items), [&](int64_t i) {
      copy_words(context, nullptr, nullptr, words_in(items[i]));
    });
  }
  for (const auto& item : items) {
    const auto [data, count] = words_in(item);
    check_cuda(cudaMemsetAsync(data, 0, count * sizeof(int64_t), stream_of(context)));
  }
}

void scan_words(const Context& context, Words words) {
  run_cub(context, [&](void* memory, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(memory, bytes, words.data, words.data, words.count,
                                         stream_of(context));
  });
}

// One scan serves all the jobs: their vectors are concatenated and scanned, and each job then
// subtracts the total of the jobs before it.
void start_scans(const Context& context, StepItems items) {
  if (items.size() == 1) {
    return scan_words(context, words_in(items[0]));
  }
  std::vector<int64_t> starts{0};
  for (const auto& item : items) {
    starts.push_back(starts.back() + words_in(item).count);
  }
  const auto joined = context.scratch<int64_t>(starts.back());
  for_each_part(context, std::ssize(items), [&](int64_t i) {
    const Words own = words_in(items[i]);
    copy_words(context, own.data, nullptr, {joined.get() + starts[i], own.count});
  });
  scan_words(context, {joined.get(), starts.back()});
  for_each_part(context, std::ssize(items), [&](int64_t i) {
    copy_words(context, joined.get() + starts[i], joined.get() + starts[i], words_in(items[i]));
  });
}

}  // namespace

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) {
    return;
  }
  // Clears the CUDA runtime's last error, which CUB would otherwise blame on its next kernel.
  (void)cudaGetLastError();
  const char* cure =
      status != cudaErrorStreamCaptureUnsupported
          ? ""
          : ". This call waits for the device, which a CUDA graph cannot capture; "
            "enter tsg.deferred_errors() before the capture. A hash table that trains "
            "waits there too, so it cannot be captured";
  throw std::runtime_error(join("CUDA error: ", cudaGetErrorString(status), cure));
}

int64_t resident_blocks(const void* kernel) {
  thread_local std::map<std::pair<const void*, int>, int64_t> known;
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  int64_t& blocks = known[{kernel, device}];
  if (blocks == 0) {
    int processors = 0;
    int each = 0;
    check_cuda(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(&each, kernel, kBlockThreads,
                                                                      0, cudaOccupancyDefault));
    blocks = int64_t{processors} * each;
  }
  return blocks;
}

bool waits_to_read() {
  return true;
}

void zero_bytes(const Context& context, void* data, int64_t bytes) {
  constexpr int64_t kWordBytes = sizeof(int64_t);
  if (bytes > 0 && (reinterpret_cast<uintptr_t>(data) | uint64_t(bytes)) % kWordBytes == 0) {
    const Words words{static_cast<int64_t*>(data), bytes / kWordBytes};
    submit(context, start_zeroing, std::make_shared<Words>(words));
  } else if (bytes > 0) {
    submit_alone(context, [=, &context] {
      check_cuda(cudaMemsetAsync(data, 0, bytes, stream_of(context)));
    });
  }
}

void copy_to_host(const Context& context, void* host, const void* device, int64_t bytes) {
  if (bytes > 0) {
    check_cuda(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
    check_cuda(cudaStreamSynchronize(stream_of(context)));
  }
}

// For pageable memory, cudaMemcpyAsync returns only once the source may be freed.
void copy_to_device(const Context& context, void* device, const void* host, int64_t bytes) {
  if (bytes > 0) {
    check_cuda(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream_of(context)));
  }
}

void send_to_device(const Context& context, void* device, const void* host, int64_t bytes) {
  auto* to = static_cast<char*>(device);
  const auto* from = static_cast<const char*>(host);
  if (bytes <= SmallInlineBytes::kCapacity) {
    send<SmallInlineBytes>(context, to, from, bytes);
  } else if (bytes <= kMostByValue) {
    send<LargeInlineBytes>(context, to, from, bytes);
  } else {
    submit_alone(context, [=, &context, copy = std::vector(from, from + bytes)] {
      copy_to_device(context, to, copy.data(), bytes);
    });
  }
}

void exclusive_scan(const Context& context, int64_t* values, int64_t count) {
  if (count > 0) {
    submit(context, start_scans, std::make_shared<Words>(Words{values, count}));
  }
}

}  // namespace tsg
