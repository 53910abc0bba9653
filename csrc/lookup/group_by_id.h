// Group by id: the transpose of the sparse matrix. cpu/ and cuda/ implement it.
#pragma once

#include <span>
#include <vector>

#include "core/bags.h"
#include "device/device.h"

namespace tsg {

struct Groups {
  // One bag for each distinct id. Its entries are the bags in which that id occurs, in the order
  // of the input, and its weights are their gains. It includes the last offset, and has no
  // padding.
  Bags bags;
  Indices distinct_ids;  // ascending
  // On CUDA the counts above are upper bounds, with empty bags at the end, until settle_count.
  const int64_t* live_bags = nullptr;
  std::vector<std::shared_ptr<void>> memory;

  int64_t settle_count(const Context& context) {
    if (live_bags != nullptr) {
      bags.num_bags = distinct_ids.size = read_value(context, live_bags);
      live_bags = nullptr;
    }
    return bags.num_bags;
  }
};

// The ids are present and below `num_rows`. Gains have the sum type of `dtype`. `sections`, in
// host memory, may save a pass and does not change the result. Its last one marks the ends.
Groups group_by_id(const Context& context, const Bags& bags, int64_t num_rows, DType dtype,
                   std::span<const Section> sections = {});

}  // namespace tsg
