// The lookup in a compacted float32 table of width 1, which is what L1 is mostly used for. Finding
// a row costs more than adding its one value, so a pass of its own would double the time.
#pragma once

#include "core/bags.h"
#include "device/context.h"
#include "index/compact_index.h"

namespace tsg {

// Adds in order, as the full table's lookup does. Returns false if an id has no row.
template <class Index, class Id>
TSG_HOST_DEVICE bool sum_linear_bag(const Index& index, const float* rows, const Bags& bags,
                                    const Id* ids, int64_t bag, float* out) {
  float sum = 0;
  for (int64_t j = bags.begin(bag), end = bags.end(bag); j < end; ++j) {
    const int64_t row = locate(index, ids[j]);
    if (row == kNoRow) [[unlikely]] {
      return false;
    }
    sum += rows[row];
  }
  out[bag] = sum * bags.scale<float>(bag);
  return true;
}

// As `pool_compact`, for bags with no weights and no padding.
void sum_linear_model(const Context& context, const CompactIndex& index, const float* rows,
                      const Bags& bags, float* out, int64_t* missed);

}  // namespace tsg
