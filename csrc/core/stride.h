// The positions that one thread takes of a range that it shares, for use in a range-based for.
#pragma once

#include "core/numbers.h"

namespace tsg {

// A step of 1 is known to the compiler on a CPU, where the loop then vectorises.
template <class Step>
struct Strided {
  int64_t first;
  int64_t last;
  Step step;

  struct Cursor {
    int64_t position;
    Step step;

    TSG_HOST_DEVICE int64_t operator*() const { return position; }
    TSG_HOST_DEVICE void operator++() { position += step; }
    TSG_HOST_DEVICE bool operator!=(int64_t limit) const { return position < limit; }
  };

  TSG_HOST_DEVICE Cursor begin() const { return {first, step}; }
  TSG_HOST_DEVICE int64_t end() const { return last; }
};

}  // namespace tsg
