// Batches small reads from the device, so that the host waits for a GPU only once.
#pragma once

#include "device/block_copy.h"

namespace tsg {

class HostReads {
 public:
  explicit HostReads(const Context& context) : context_(&context) {}

  // Queues a read, which is in `host` after `finish`. The kernels that write `device` must have
  // been started, and both arrays must live until `finish`.
  template <class T>
  void add(T* host, const T* device, int64_t count = 1) {
    static_assert(sizeof(T) % kWordBytes == 0);
    add_words({host, device, count * int64_t{sizeof(T)} / kWordBytes});
  }

  // Waits for the stream, unless nothing was added since the last call.
  void finish();

 private:
  static constexpr int64_t kWordBytes = sizeof(int64_t);

  void add_words(const BlockCopy& read);

  const Context* context_;
  std::vector<BlockCopy> pending_;
};

}  // namespace tsg
