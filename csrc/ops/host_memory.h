// Large allocations on the host.
#pragma once

#include <cstdint>

namespace tsg {

// Whether `bytes` is more than the machine has.
bool exceeds_host_memory(int64_t bytes);

// Asks for huge pages, if the block is large enough. Random reads of a table's rows then avoid TLB
// misses. Results gain too: their memory often goes back to the system between two steps, and
// faulting it in again a small page at a time would take longer than most kernels.
void advise_huge_pages(void* data, int64_t bytes);

// Maps zeros that take no memory until they are written. Free them with `unmap_zeros`.
void* map_zeros(int64_t bytes);
void unmap_zeros(void* data);

// Returns the pages of freed blocks to the system. malloc would keep them if the blocks were small.
void release_freed_pages();

}  // namespace tsg
