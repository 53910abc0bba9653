// Group by id: the transpose of the sparse matrix. cpu/ and cuda/ implement it.
#pragma once

#include <span>
#include <vector>

#include "core/bags.h"
#include "device/device.h"

namespace tsg {

struct Groups {
  // One bag for each distinct id. A bag's entries are the input bags in which that id occurs, in
  // the order of the input, and its weights are their gains. The offsets include the last, and
  // there is no padding.
  Bags bags;
  Indices distinct_ids;  // ascending
  // On CUDA this points to the true number of groups, on the device. Until settle_count reads it,
  // the counts above are upper bounds, and the extra bags at the end are empty.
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

// `bags.ids` must be present and below `num_rows`. The gains have the sum type of `dtype`.
// `sections` is optional and in host memory: it may save a pass, and does not change the result.
// Its last element only marks the ends.
Groups group_by_id(const Context& context, const Bags& bags, int64_t num_rows, DType dtype,
                   std::span<const Section> sections = {});

}  // namespace tsg
