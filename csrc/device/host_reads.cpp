#include "device/host_reads.h"

#include <utility>

#include "device/device.h"

namespace tsg {

void HostReads::add_words(const BlockCopy& read) {
  if (!waits_to_read()) {
    copy_to_host(*context_, read.to, read.from, read.elements * kWordBytes);
  } else if (read.elements > 0) {
    pending_.push_back(read);
  }
}

void HostReads::finish() {
  const std::vector<BlockCopy> reads = std::exchange(pending_, {});
  if (reads.size() == 1) {
    copy_to_host(*context_, reads[0].to, reads[0].from, reads[0].elements * kWordBytes);
  }
  if (reads.size() <= 1) {
    return;
  }
  int64_t total = 0;
  for (const BlockCopy& read : reads) {
    total += read.elements;
  }
  const auto on_device = context_->scratch<int64_t>(total);
  std::vector<BlockCopy> gathering = reads;
  int64_t* end = on_device.get();
  for (BlockCopy& copy : gathering) {
    copy.to = std::exchange(end, end + copy.elements);
  }
  copy_blocks(*context_, gathering, kWordBytes);
  std::vector<int64_t> on_host(total);
  copy_to_host(*context_, on_host.data(), on_device.get(), total * kWordBytes);
  const int64_t* next = on_host.data();
  for (const BlockCopy& read : reads) {
    memcpy(read.to, std::exchange(next, next + read.elements), read.elements * kWordBytes);
  }
}

}  // namespace tsg
