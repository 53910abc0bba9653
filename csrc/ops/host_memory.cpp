#include "ops/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace tsg {
namespace {

// The tightest limit on a control group or its ancestors.
int64_t group_limit(const std::string& root, std::string group, const std::string& file) {
  int64_t limit = INT64_MAX;
  for (;; group.resize(group.rfind('/'))) {
    int64_t value = 0;
    if (std::ifstream(std::string(root).append(group).append(file)) >> value) {
      limit = std::min(limit, value);
    }
    if (group.find('/') == std::string::npos) {
      return limit;
    }
  }
}

int64_t host_memory() {
  int64_t limit = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::string group = line.substr(line.rfind(':') + 1);
    if (line.starts_with("0::")) {
      limit = std::min(limit, group_limit("/sys/fs/cgroup", group, "/memory.max"));
    } else if (line.find(":memory:") != std::string::npos) {
      limit =
          std::min(limit, group_limit("/sys/fs/cgroup/memory", group, "/memory.limit_in_bytes"));
    }
  }
  return limit;
}

}  // namespace

bool exceeds_host_memory(int64_t bytes) {
  // Reading the limits costs nothing beside filling this much, and they may have changed.
  constexpr int64_t kWorthAsking = int64_t{1} << 28;
  return bytes > kWorthAsking && bytes > host_memory();
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{1} << 21;
  if (bytes >= 2 * kHugePage) {  // so it holds one at least
    const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
    madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
#endif
}

}  // namespace tsg
