#include "ops/host_memory.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace tsg {

bool exceeds_host_memory(int64_t bytes) {
  static const int64_t installed = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  return bytes > installed;
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{1} << 21;
  if (bytes >= 2 * kHugePage) {  // so that it contains a whole aligned huge page
    const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
    madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
#endif
}

// The mapping's size is stored in an extra page before the data, for unmap_zeros.
void* map_zeros(int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  void* start = mmap(nullptr, page + bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw std::bad_alloc();
  }
  *static_cast<int64_t*>(start) = page + bytes;
  advise_huge_pages(static_cast<char*>(start) + page, bytes);
  return static_cast<char*>(start) + page;
}

void unmap_zeros(void* data) {
  void* start = static_cast<char*>(data) - sysconf(_SC_PAGESIZE);
  munmap(start, *static_cast<int64_t*>(start));
}

void release_freed_pages() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace tsg
