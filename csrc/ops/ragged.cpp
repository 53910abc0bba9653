// Ops on one ragged dimension, given as values and row splits.
#include "kernels/ragged.h"

#include "core/limits.h"
#include "kernels/checks.h"
#include "kernels/indexing.h"
#include "kernels/products.h"
#include "kernels/ragged_layout.h"
#include "ops/register.h"

namespace tsg {
namespace {

using Count = std::optional<int64_t>;

Indices read_splits(Call& call, const Tensor& row_splits, int64_t num_values) {
  require_count("the number of values", num_values, kMaxRows);
  const Indices splits = call.index_vector("row_splits", row_splits);
  Checks checks(call);
  checks.offsets("row_splits", splits, num_values, "values", /*include_last_offset=*/true);
  checks.run();
  return splits;
}

void check_row_splits(const Tensor& row_splits, int64_t num_values) {
  Call call("row_splits", row_splits);
  read_splits(call, row_splits, num_values);
}

// Returns a copy of the splits, as a compiler drops a check whose result nothing uses.
Tensor common_row_splits(const Tensor& first, const Tensor& second) {
  Call call("first", first);
  const Indices a = call.index_vector("first", first);
  const Indices b = call.index_vector("second", second);
  require(a.size == b.size, "the ragged tensors have ", a.size - 1, " and ", b.size - 1,
          " rows, but must have the same row splits");
  if (const int64_t from_end = first_difference_from_end(call, a, b)) {
    const int64_t at = a.size - from_end;
    fail("row_splits[", at, "] is ", read_index(call, a, at), " in one ragged tensor and ",
         read_index(call, b, at), " in the other, but they must be the same");
  }
  return call.copy(first, first.scalar_type());
}

Tensor reduce(const Tensor& values, const Tensor& row_splits, const std::string& reduction) {
  require(reduction == "sum" || reduction == "mean" || reduction == "max", "reduction is '",
          reduction, "', but must be 'sum', 'mean' or 'max'");
  Call call("values", values);
  const bool integer_sum = reduction == "sum" && is_integer(values.scalar_type());
  const Matrix source =
      integer_sum ? call.rows("values", values) : call.float_rows("values", values);
  Bags bags;
  bags.offsets = read_splits(call, row_splits, source.rows);
  bags.num_bags = bags.offsets.size - 1;
  bags.num_ids = source.rows;
  bags.mode = reduction == "mean" ? Mode::kMean : Mode::kSum;
  Tensor out = call.empty(with_leading({bags.num_bags}, values), values.scalar_type());
  if (integer_sum) {
    pool_integers(call, source, bags, new_rows(out));
  } else if (reduction == "max") {
    ragged_max(call, source, bags.offsets, new_rows(out));
  } else {
    Lookup(call, source, bags).write(new_rows(out));
  }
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

// The padded length: the longest row's, unless one is given, which every row must then fit.
int64_t padded_length(const Call& call, Indices splits, Count length) {
  const auto memory = call.scratch<int64_t>(splits.size - 1);
  const Indices lengths(memory.get(), splits.size - 1);
  row_lengths(call, splits, memory.get());
  if (!length) {
    return largest_index(call, lengths);
  }
  require_count("length", *length, kMaxRows);
  Checks checks(call);
  checks.in_range("row_lengths", lengths, *length + 1, "lengths that fit the padded dimension");
  checks.run();
  return *length;
}

Tensor to_padded(const Tensor& values, const Tensor& row_splits, Count given_length,
                 const OptionalTensor& padding_value) {
  Call call("values", values);
  const Matrix source = call.rows("values", values);
  const Indices splits = read_splits(call, row_splits, source.rows);
  const void* padding = nullptr;
  if (padding_value) {
    require_type("padding_value", *padding_value, values.scalar_type());
    require_shape("padding_value", *padding_value, {});
    padding = call.contiguous("padding_value", *padding_value).const_data_ptr();
  }
  const int64_t length = padded_length(call, splits, given_length);
  Tensor out = call.empty(with_leading({splits.size - 1, length}, values), values.scalar_type());
  pad_rows(call, source, splits, length, padding, new_rows(out, 2));
  return out;
}

Tensor from_padded(const Tensor& padded, const Tensor& row_splits, Count given_values) {
  Call call("padded", padded);
  const Matrix source = call.rows("padded", padded, 2);
  const Indices unchecked = call.index_vector("row_splits", row_splits);
  int64_t num_values = given_values.value_or(0);
  if (!given_values && unchecked.size > 0) {
    num_values = larger<int64_t>(0, read_index(call, unchecked, unchecked.size - 1));
  }
  const Indices splits = read_splits(call, row_splits, num_values);
  require_shape("padded", padded, with_leading({splits.size - 1}, padded));
  const int64_t length = padded_length(call, splits, padded.size(1));
  Tensor out = call.empty(with_leading({num_values}, padded, 2), padded.scalar_type());
  unpad_rows(call, source, splits, length, new_rows(out));
  return out;
}

Tensor splits_from_rowids(const Tensor& value_rowids, Count num_rows) {
  Call call("value_rowids", value_rowids);
  require_count("num_rows", num_rows.value_or(0), kMaxIds - 1);
  const Indices rowids = call.index_vector("value_rowids", value_rowids);
  Checks checks(call);
  checks.sorted_in_range("value_rowids", rowids, num_rows.value_or(kMaxIds - 1),
                         num_rows ? "num_rows" : "rows in one call");
  checks.run();
  const int64_t rows = num_rows ? *num_rows : count_segments(call, rowids);
  Tensor out = call.empty({rows + 1}, value_rowids.scalar_type());
  offsets_from_segment_ids(call, rowids, new_indices(out));
  return out;
}

std::tuple<Tensor, Tensor> take_rows(const Tensor& row_splits, int64_t num_values,
                                     const Tensor& index) {
  Call call("row_splits", row_splits);
  require_count("num_values", num_values, kMaxIds);
  const Indices splits = call.index_vector("row_splits", row_splits);
  const Indices rows = call.index_vector("index", index);
  Checks checks(call);
  checks.offsets("row_splits", splits, num_values, "values", /*include_last_offset=*/true);
  checks.in_range("index", rows, splits.size - 1, "the ragged tensor's rows");
  checks.run();
  const auto taken = call.scratch<int64_t>(rows.size + 1);
  taken_splits(call, splits, rows, taken.get());
  const int64_t total = read_value(call, taken.get() + rows.size);
  require_count("the number of values taken", total, kMaxIds);
  const Tensor new_splits = call.empty({rows.size + 1}, row_splits.scalar_type());
  const Tensor positions = call.empty({total}, row_splits.scalar_type());
  copy_indices(call, Indices(taken.get(), rows.size + 1), new_indices(new_splits));
  taken_positions(call, splits, rows, taken.get(), new_indices(positions));
  return {new_splits, positions};
}

}  // namespace

TSG_KERNELS(library) {
  implement<check_row_splits>(library, "_check_row_splits");
  implement<common_row_splits>(library, "_common_row_splits");
  implement<reduce>(library, "ragged_reduce");
  implement<expand>(library, "ragged_expand");
  implement<max_grad>(library, "_ragged_max_grad");
  implement<softmax>(library, "ragged_softmax");
  implement<softmax_grad>(library, "_ragged_softmax_grad");
  implement<to_padded>(library, "ragged_to_padded");
  implement<from_padded>(library, "ragged_from_padded");
  implement<splits_from_rowids>(library, "ragged_row_splits");
  implement<take_rows>(library, "ragged_take_rows");
}

}  // namespace tsg
