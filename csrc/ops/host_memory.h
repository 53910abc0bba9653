// Large allocations on the host.
#pragma once

#include <cstdint>

namespace tsg {

// Whether `bytes` is more than the machine has, or than the process's control groups allow.
bool exceeds_host_memory(int64_t bytes);

// The allocator often gives a large block back to the system between two steps. Faulting it in
// again a small page at a time would take longer than most kernels.
void advise_huge_pages(void* data, int64_t bytes);

}  // namespace tsg
