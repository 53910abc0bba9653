// Checking, padding and selecting along one ragged dimension, given as values and row splits.
#include "ragged/ragged_layout.h"

#include "device/device.h"
#include "lookup/indexing.h"
#include "ops/ragged_arguments.h"
#include "ops/register.h"
#include "ragged/mask.h"

namespace tsg {
namespace {

using Count = std::optional<int64_t>;

int64_t length_of(const Call& call, Indices splits, int64_t row) {
  const auto end = static_cast<uint64_t>(read_index(call, splits, row + 1));
  return static_cast<int64_t>(end - read_index(call, splits, row));
}

void check_row_splits(const Tensor& row_splits, int64_t num_values) {
  Call call("row_splits", row_splits);
  read_splits(call, row_splits, num_values);
}

// Checks that two ragged tensors have the same splits. It returns a copy of them, because a
// compiler would drop a check whose result nothing uses.
Tensor common_row_splits(const Tensor& first, const Tensor& second) {
  Call call("first", first);
  const Indices a = call.index_vector("first", first);
  const Indices b = call.index_vector("second", second);
  require(a.size == b.size, "the ragged tensors have ", a.size - 1, " and ", b.size - 1,
          " rows, but must have the same row splits");
  if (const auto difference = first_difference(call, a, b)) {
    const int64_t at = *difference;
    const std::string lengths =
        at == 0 ? ""
                : join(": row ", at - 1, " has length ", length_of(call, a, at - 1), " and ",
                       length_of(call, b, at - 1));
    fail("row_splits[", at, "] is ", read_index(call, a, at), " in one ragged tensor and ",
         read_index(call, b, at), " in the other, but they must be the same", lengths);
  }
  return call.copy(first, first.scalar_type());
}

// Returns `length` after checking that every row fits it. Without `length`, returns the length of
// the longest row.
int64_t padded_length(const Call& call, Indices splits, Count length) {
  if (!length) {
    const auto lengths = call.scratch<int64_t>(splits.size - 1);
    row_lengths(call, splits, lengths.get());
    return largest_index(call, Indices(lengths.get(), splits.size - 1));
  }
  if (const auto row = first_row_longer(call, splits, *length)) {
    fail_out_of_range("row_lengths", *row, length_of(call, splits, *row), *length + 1,
                      "lengths that fit the padded dimension");
  }
  return *length;
}

Tensor fit(const Tensor& values, const Tensor& row_splits, Count given_length,
           const OptionalTensor& padding_value, bool at_start, bool truncate) {
  Call call("values", values);
  const Matrix source = call.rows("values", values);
  const Indices splits = read_splits(call, row_splits, source.rows);
  const void* padding = nullptr;
  if (padding_value) {
    require_type("padding_value", *padding_value, values.scalar_type());
    require_shape("padding_value", *padding_value, {});
    padding = call.contiguous("padding_value", *padding_value).const_data_ptr();
  }
  require_count("length", given_length.value_or(0), kMaxRows);
  const int64_t length =
      truncate && given_length ? *given_length : padded_length(call, splits, given_length);
  Tensor out = call.empty(with_leading({splits.size - 1, length}, values), values.scalar_type());
  pad_rows(call, source, splits, {length, at_start}, padding, new_rows(out, 2));
  return out;
}

Tensor to_padded(const Tensor& values, const Tensor& row_splits, Count length,
                 const OptionalTensor& padding_value) {
  return fit(values, row_splits, length, padding_value, /*at_start=*/false, /*truncate=*/false);
}

Tensor unpad(const Tensor& padded, const Tensor& row_splits, int64_t num_values, bool at_start,
             bool was_cut) {
  Call call("padded", padded);
  const Matrix source = call.rows("padded", padded, 2);
  const Indices splits = read_splits(call, row_splits, num_values);
  require_shape("padded", padded, with_leading({splits.size - 1}, padded));
  const int64_t length = was_cut ? padded.size(1) : padded_length(call, splits, padded.size(1));
  Tensor out = call.empty(with_leading({num_values}, padded, 2), padded.scalar_type());
  unpad_rows(call, source, splits, {length, at_start}, new_rows(out));
  return out;
}

Tensor unfit(const Tensor& padded, const Tensor& row_splits, int64_t num_values, bool at_start) {
  return unpad(padded, row_splits, num_values, at_start, /*was_cut=*/true);
}

Tensor from_padded(const Tensor& padded, const Tensor& row_splits, Count num_values) {
  if (!num_values) {
    Call call("padded", padded);
    const Indices splits = call.index_vector("row_splits", row_splits);
    num_values =
        splits.size == 0 ? 0 : larger<int64_t>(0, read_index(call, splits, splits.size - 1));
  }
  return unpad(padded, row_splits, *num_values, /*at_start=*/false, /*was_cut=*/false);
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

Tensor index_each_row(const Tensor& row_splits, int64_t num_values, int64_t index) {
  Call call("row_splits", row_splits);
  const Indices splits = read_splits(call, row_splits, num_values);
  Tensor out = call.empty({splits.size - 1}, ScalarType::Long);
  if (const auto row = positions_at(call, splits, index, new_indices(out))) {
    const int64_t length = length_of(call, splits, *row);
    throw std::out_of_range(join("index ", index, " is outside [", -length, ", ", length,
                                 "), as row ", *row, " has length ", length));
  }
  return out;
}

Tensor flip(const Tensor& values, const Tensor& row_splits) {
  Call call("values", values);
  const Matrix source = call.rows("values", values);
  const Indices splits = read_splits(call, row_splits, source.rows);
  Tensor out = call.empty(shape_of(values), values.scalar_type());
  flip_rows(call, source, splits, new_rows(out));
  return out;
}

Mask read_mask(Call& call, const Tensor& mask) {
  const Tensor flags = call.contiguous("mask", mask);
  require_type("mask", mask, ScalarType::Bool);
  require_dims("mask", mask, 1);
  return {call, static_cast<const uint8_t*>(flags.const_data_ptr()), mask.numel()};
}

std::tuple<Tensor, Tensor> mask_values(const Tensor& values, const Tensor& row_splits,
                                       const Tensor& mask) {
  Call call("values", values);
  const Matrix source = call.rows("values", values);
  const Indices splits = read_splits(call, row_splits, source.rows);
  const Mask kept = read_mask(call, mask);
  require_shape("mask", mask, {source.rows});
  const Tensor out = call.empty(with_leading({kept.count_kept()}, values), values.scalar_type());
  const Tensor new_splits = call.empty({splits.size}, row_splits.scalar_type());
  kept.keep(source, new_rows(out));
  kept.renumber(splits, new_indices(new_splits));
  return {out, new_splits};
}

Tensor unmask_values(const Tensor& values, const Tensor& mask) {
  Call call("values", values);
  const Matrix source = call.rows("values", values);
  const Mask kept = read_mask(call, mask);
  require_shape("values", values, with_leading({kept.count_kept()}, values));
  Tensor out = call.empty(with_leading({mask.numel()}, values), values.scalar_type());
  kept.restore(source, new_rows(out));
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<check_row_splits>(library, "_check_row_splits");
  implement<common_row_splits>(library, "_common_row_splits");
  implement<to_padded>(library, "ragged_to_padded");
  implement<from_padded>(library, "ragged_from_padded");
  implement<splits_from_rowids>(library, "ragged_row_splits");
  implement<take_rows>(library, "ragged_take_rows");
  implement<fit>(library, "ragged_fit");
  implement<unfit>(library, "_ragged_unfit");
  implement<index_each_row>(library, "ragged_index");
  implement<flip>(library, "ragged_flip");
  implement<mask_values>(library, "ragged_mask");
  implement<unmask_values>(library, "_ragged_unmask");
}

}  // namespace tsg
