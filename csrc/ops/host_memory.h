// Large allocations on the host.
#pragma once

#include <cstdint>

namespace tsg {

// Whether `bytes` is more than the machine has.
bool exceeds_host_memory(int64_t bytes);

// Asks for huge pages, if the block is large enough. A table's random rows then miss no TLB entry.
// A result's memory often goes back to the system between two steps, and faulting it in again a
// small page at a time would take longer than most kernels.
void advise_huge_pages(void* data, int64_t bytes);

// Zeros that take no memory until they are written. Only `unmap_zeros` frees them.
void* map_zeros(int64_t bytes);
void unmap_zeros(void* data);

// Gives the system back the pages of freed blocks, which malloc keeps if the blocks were small.
void release_freed_pages();

}  // namespace tsg
