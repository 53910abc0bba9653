// The argument that describes one ragged dimension.
#pragma once

#include "core/limits.h"
#include "device/checks.h"
#include "ops/call.h"

namespace tsg {

inline Indices read_splits(Call& call, const Tensor& row_splits, int64_t num_values) {
  require_count("the number of values", num_values, kMaxRows);
  const Indices splits = call.index_vector("row_splits", row_splits);
  Checks checks(call);
  checks.offsets("row_splits", splits, num_values, "values", /*include_last_offset=*/true);
  checks.run();
  return splits;
}

}  // namespace tsg
