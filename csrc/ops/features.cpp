// Hashes and crosses of raw values. Strings are bytes with their row splits.
#include "features/features.h"

#include "core/limits.h"
#include "device/checks.h"
#include "ops/register.h"

namespace tsg {
namespace {

// Reads integers of any type as int32 or int64. A uint64 keeps its bit pattern.
Indices read_integers(Call& call, Name name, const Tensor& values) {
  call.require_usable(name, values);
  switch (values.scalar_type()) {
    case ScalarType::Byte:
    case ScalarType::Char:
    case ScalarType::Short:
    case ScalarType::UInt16:
    case ScalarType::UInt32:
    case ScalarType::UInt64:
      return call.indices(name, call.converted(values, ScalarType::Long));
    default:
      return call.indices(name, values);
  }
}

Column read_column(Call& call, const Tensor& values, const OptionalTensor& row_splits) {
  if (!row_splits) {
    const Indices integers = read_integers(call, "values", values);
    return {values.numel(), nullptr, {}, integers, values.scalar_type() == ScalarType::UInt64};
  }
  require_type("values", values, ScalarType::Byte);
  require_dims("values", values, 1);
  const Indices splits = call.index_vector("row_splits", *row_splits);
  Checks checks(call);
  checks.offsets("row_splits", splits, values.numel(), "bytes", /*include_last_offset=*/true);
  checks.run();
  const void* bytes = call.contiguous("values", values).const_data_ptr();
  return {splits.size - 1, static_cast<const uint8_t*>(bytes), splits, {}};
}

Tensor hash(const Tensor& values, const OptionalTensor& row_splits, const Hashing& how) {
  Call call("values", values);
  const Column column = read_column(call, values, row_splits);
  Tensor out = call.empty(row_splits ? Shape{column.count} : shape_of(values), ScalarType::Long);
  hash_column(call, column, how, static_cast<int64_t*>(out.mutable_data_ptr()));
  return out;
}

Tensor fingerprint(const Tensor& values, const OptionalTensor& row_splits) {
  return hash(values, row_splits, {});
}

Tensor hash_bucket(const Tensor& values, const OptionalTensor& row_splits, int64_t num_bins,
                   const std::optional<std::string>& mask,
                   const std::optional<std::vector<int64_t>>& salt) {
  require(num_bins >= 1, "num_bins is ", num_bins, ", but must be at least 1");
  Hashing how{num_bins, mask, std::nullopt};
  if (salt) {
    require_length("salt", salt->size(), 2);
    how.salt = {uint64_t((*salt)[0]), uint64_t((*salt)[1])};
  }
  return hash(values, row_splits, how);
}

Tensor to_number(const Tensor& values, const Tensor& row_splits, const std::string& decimal,
                 std::optional<double> empty) {
  require(decimal == "." || decimal == ",", "decimal is '", decimal, "', but must be '.' or ','");
  Call call("values", values);
  const Column strings = read_column(call, values, row_splits);
  Tensor out = call.empty({strings.count}, ScalarType::Double);
  read_numbers(call, strings, decimal[0], empty.value_or(NAN),
               static_cast<double*>(out.mutable_data_ptr()));
  return out;
}

std::tuple<Tensor, Tensor> cross(const std::vector<Tensor>& values,
                                 const std::vector<OptionalTensor>& row_splits, int64_t num_bins,
                                 int64_t hash_key) {
  require(!values.empty(), "values is empty, but must have at least one column");
  require_length("row_splits", row_splits.size(), values.size());
  require_count("num_bins", num_bins, INT64_MAX);
  Call call({"values", 0}, values[0]);
  Checks checks(call);
  std::vector<Bags> columns;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const Indices ids = read_integers(call, {"values", i}, values[i]);
    require_dims({"values", i}, values[i], 1);
    Bags& column = columns.emplace_back(single_entry_bags(ids.size, ids));
    if (const OptionalTensor& splits = row_splits[i]) {
      column.offsets = call.index_vector({"row_splits", i}, *splits);
      column.num_bags = column.offsets.size - 1;
      checks.offsets({"row_splits", i}, column.offsets, ids.size, "values", true);
    }
    require(column.num_bags == columns[0].num_bags, "column ", i, " has ", column.num_bags,
            " rows, but column 0 has ", columns[0].num_bags);
  }
  checks.run();
  const Cross product(call, columns);
  const Tensor splits = call.empty({columns[0].num_bags + 1}, ScalarType::Long);
  auto* bounds = static_cast<int64_t*>(splits.mutable_data_ptr());
  const int64_t total = product.count(bounds);
  require(total <= kMaxIds, "the product of the columns has ", total,
          " values or more, which is past the limit of ", kMaxIds,
          " for one call; use smaller batches, or shorter lists");
  const Tensor out = call.empty({total}, ScalarType::Long);
  product.write(bounds, total, hash_key, num_bins, static_cast<int64_t*>(out.mutable_data_ptr()));
  return {out, splits};
}

}  // namespace

TSG_KERNELS(library) {
  implement<fingerprint>(library, "fingerprint");
  implement<hash_bucket>(library, "hash_bucket");
  implement<to_number>(library, "to_number");
  implement<cross>(library, "cross");
}

}  // namespace tsg
