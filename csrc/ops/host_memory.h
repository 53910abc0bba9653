// Large allocations on the host.
#pragma once

#include <cstdint>

namespace tsg {

// Whether `bytes` is more than the machine has, or than the process's control groups allow.
bool exceeds_host_memory(int64_t bytes);

// For memory that is not yet touched. Page faults otherwise take longer than most kernels.
void advise_huge_pages(void* data, int64_t bytes);

}  // namespace tsg
