// Arithmetic along one ragged dimension, given as values and row splits.
#include "ragged/ragged.h"

#include "lookup/indexing.h"
#include "lookup/products.h"
#include "ops/ragged_arguments.h"
#include "ops/register.h"
#include "ragged/ragged_layout.h"

namespace tsg {
namespace {

Tensor reduce_ragged(const Tensor& values, const Tensor& row_splits, const std::string& reduction) {
  const bool is_extreme = reduction == "max" || reduction == "min";
  require(reduction == "sum" || reduction == "mean" || is_extreme, "reduction is '", reduction,
          "', but must be 'sum', 'mean', 'max' or 'min'");
  Call call("values", values);
  const bool integer_sum = reduction == "sum" && is_integer(values.scalar_type());
  const Matrix source = integer_sum || (is_extreme && values.scalar_type() == ScalarType::Long)
                            ? call.rows("values", values)
                            : call.float_rows("values", values);
  Bags bags;
  bags.offsets = read_splits(call, row_splits, source.rows);
  bags.num_bags = bags.offsets.size - 1;
  bags.num_ids = source.rows;
  bags.mode = reduction == "mean" ? Mode::kMean : Mode::kSum;
  Tensor out = call.empty(with_leading({bags.num_bags}, values), values.scalar_type());
  if (integer_sum) {
    pool_integers(call, source, bags, new_rows(out));
  } else if (is_extreme) {
    ragged_extremes(call, source, bags.offsets, reduction == "min", new_rows(out));
  } else {
    Lookup(call, source, bags).write(new_rows(out));
  }
  return out;
}

Tensor cumsum(const Tensor& values, const Tensor& row_splits, bool reverse) {
  Call call("values", values);
  const Matrix source = values.scalar_type() == ScalarType::Long
                            ? call.rows("values", values)
                            : call.float_rows("values", values);
  const Indices splits = read_splits(call, row_splits, source.rows);
  Tensor out = call.empty(shape_of(values), values.scalar_type());
  ragged_cumsum(call, source, splits, reverse, new_rows(out));
  return out;
}

Tensor expand(const Tensor& rows, const Tensor& row_splits, int64_t num_values, bool average) {
  Call call("rows", rows);
  const Matrix source = average ? call.float_rows("rows", rows) : call.rows("rows", rows);
  const Indices splits = read_splits(call, row_splits, num_values);
  require_shape("rows", rows, with_leading({splits.size - 1}, rows));
  Tensor out = call.empty(with_leading({num_values}, rows), rows.scalar_type());
  expand_rows(call, source, splits, average, new_rows(out));
  return out;
}

Tensor max_grad(const Tensor& grad, const Tensor& values, const Tensor& row_splits) {
  Call call("values", values);
  const Matrix source = call.float_rows("values", values);
  const Matrix upstream = call.rows("grad", grad);
  const Indices splits = read_splits(call, row_splits, source.rows);
  require_type("grad", grad, values.scalar_type());
  require_shape("grad", grad, with_leading({splits.size - 1}, values));
  Tensor out = call.empty(shape_of(values), values.scalar_type());
  ragged_max_gradient(call, upstream, source, splits, new_rows(out));
  return out;
}

Tensor softmax(const Tensor& values, const Tensor& row_splits) {
  Call call("values", values);
  const Matrix source = call.float_rows("values", values);
  const Indices splits = read_splits(call, row_splits, source.rows);
  Tensor out = call.empty(shape_of(values), values.scalar_type());
  if (out.numel() > 0) {
    ragged_softmax(call, source, splits, new_rows(out));
  }
  return out;
}

Tensor softmax_grad(const Tensor& grad, const Tensor& output, const Tensor& row_splits) {
  Call call("output", output);
  const Matrix source = call.float_rows("output", output);
  const Matrix upstream = call.rows("grad", grad);
  const Indices splits = read_splits(call, row_splits, source.rows);
  require_type("grad", grad, output.scalar_type());
  require_shape("grad", grad, shape_of(output));
  Tensor out = call.empty(shape_of(output), output.scalar_type());
  if (out.numel() > 0) {
    ragged_softmax_gradient(call, upstream, source, splits, new_rows(out));
  }
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<reduce_ragged>(library, "ragged_reduce");
  implement<cumsum>(library, "ragged_cumsum");
  implement<expand>(library, "ragged_expand");
  implement<max_grad>(library, "_ragged_max_grad");
  implement<softmax>(library, "ragged_softmax");
  implement<softmax_grad>(library, "_ragged_softmax_grad");
}

}  // namespace tsg
