// Row-sparse tensors: gather makes their gradients, and densify and coalesce add their rows up.
#include "core/limits.h"
#include "device/checks.h"
#include "lookup/indexing.h"
#include "ops/register.h"
#include "ops/row_gradient.h"

namespace tsg {
namespace {

Indices read_indices(Call& call, const Tensor& indices, std::optional<int64_t> num_rows) {
  require_count("num_rows", num_rows.value_or(0), kMaxRows);
  const Indices ids = call.indices("indices", indices);
  Checks checks(call);
  checks.in_range("indices", ids, num_rows.value_or(kMaxRows),
                  num_rows ? "the dense rows" : "rows in any table");
  checks.run();
  return ids;
}

void check_indices(const Tensor& indices, std::optional<int64_t> num_rows) {
  Call call("indices", indices);
  read_indices(call, indices, num_rows);
}

Tensor gather(const Tensor& params, const Tensor& indices, bool /*sparse_gradient*/) {
  Call call("params", params);
  const Matrix table = call.table("params", params);
  const Indices ids = read_indices(call, indices, table.rows);
  Tensor out = call.empty(with_leading(shape_of(indices), params), params.scalar_type());
  const Matrix rows = new_rows(out, indices.dim());
  gather_rows(call, table, ids, rows);
  return out;
}

RowGradient sum_slices(Call& call, const Tensor& indices, const Tensor& values,
                       std::optional<int64_t> num_rows) {
  const Indices ids = read_indices(call, indices, num_rows);
  const Matrix source = call.float_rows("values", values, indices.dim());
  require_shape("values", values, with_leading(shape_of(indices), values, indices.dim()));
  const int64_t rows = num_rows ? *num_rows : largest_index(call, ids) + 1;
  return {call, source, single_entry_bags(ids.size, ids), rows};
}

Tensor densify(const Tensor& indices, const Tensor& values, int64_t num_rows) {
  Call call("values", values);
  const RowGradient sums = sum_slices(call, indices, values, num_rows);
  return dense_gradient(call, sums, with_leading({num_rows}, values, indices.dim()),
                        values.scalar_type());
}

std::tuple<Tensor, Tensor> coalesce(const Tensor& indices, const Tensor& values,
                                    std::optional<int64_t> num_rows) {
  Call call("values", values);
  const RowGradient sums = sum_slices(call, indices, values, num_rows);
  const auto result = compact_gradient(call, sums, with_leading({}, values, indices.dim()),
                                       values.scalar_type(), indices.scalar_type());
  return {result.values, result.rows};
}

}  // namespace

TSG_KERNELS(library) {
  implement<check_indices>(library, "_check_indices");
  implement<gather>(library, "gather");
  implement<densify>(library, "densify");
  implement<coalesce>(library, "coalesce");
}

}  // namespace tsg
