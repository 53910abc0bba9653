// Writes a RowGradient out as tensors, in compact or in dense form.
#pragma once

#include "lookup/products.h"
#include "ops/call.h"

namespace tsg {

struct CompactRows {
  Tensor values;
  Tensor rows;  // distinct and ascending
};

// `row_shape` is the shape of the result after its first dimension.
inline CompactRows compact_gradient(const Call& call, RowGradient gradient, Shape row_shape,
                                    ScalarType value_type, ScalarType index_type) {
  const int64_t count = gradient.count_rows();
  row_shape.insert(row_shape.begin(), count);
  CompactRows result{call.empty(row_shape, value_type), call.empty({count}, index_type)};
  gradient.write_compact(new_rows(result.values), new_indices(result.rows));
  return result;
}

inline Tensor dense_gradient(const Call& call, const RowGradient& gradient, const Shape& shape,
                             ScalarType type) {
  Tensor result = call.empty(shape, type);
  gradient.write_dense(new_rows(result));
  return result;
}

}  // namespace tsg
