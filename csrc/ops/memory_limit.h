// How much host memory this process could ever use.
#pragma once

#include <cstdint>

namespace tsg {

// Whether `bytes` is more than the machine has, or than the process's control groups allow.
bool exceeds_host_memory(int64_t bytes);

}  // namespace tsg
