// A strided range for range-based for loops: one thread's positions in a range that a team shares.
#pragma once

#include "core/numbers.h"

namespace tsg {

// On a CPU, Step is a compile-time 1, which lets the loop vectorise.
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
