// The lookups that exported models hold, for one table or many, and the gradients of plain bags.
#include "device/device.h"
#include "lookup/bag_gains.h"
#include "lookup/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/lookup.h"
#include "ops/register.h"
#include "ops/row_gradient.h"

namespace tsg {
namespace {

using PaddingId = std::optional<int64_t>;

Matrix read_table(Call& call, Name name, const Tensor& table) {
  const Matrix matrix = call.table(name, table);
  require_dims(name, table, 2);
  require_float(name, table);
  return matrix;
}

Tensor embedding_bag(const Tensor& table, const Tensor& ids, const OptionalTensor& offsets,
                     const OptionalTensor& weights, const std::string& mode,
                     bool include_last_offset, PaddingId padding, bool /*sparse_gradient*/) {
  const Plan plan{{{0, parse_mode("mode", mode), include_last_offset, padding}}, {}};
  return look_up({plan, {table}, {ids, offsets, weights}})[0];
}

Tensor embedding(const Tensor& table, const Tensor& ids, PaddingId padding,
                 bool /*sparse_gradient*/) {
  const Plan plan{{{0, std::nullopt, false, padding}}, {}};
  return look_up({plan, {table}, {ids, std::nullopt, std::nullopt}})[0];
}

std::vector<Tensor> embedding_bag_collection(
    const std::vector<Tensor>& tables, const std::vector<int64_t>& feature_tables,
    const std::vector<Tensor>& ids, const std::vector<OptionalTensor>& offsets,
    const std::vector<OptionalTensor>& weights, const std::vector<std::string>& modes,
    const std::vector<bool>& include_last_offset, const std::vector<int64_t>& padding,
    const std::vector<bool>& sparse_gradient) {
  require_features(feature_tables, tables.size(), ids.size(), offsets.size(), weights.size());
  require_length("modes", modes.size(), tables.size());
  require_length("include_last_offset", include_last_offset.size(), ids.size());
  require_length("padding_idx", padding.size(), tables.size());
  require_length("sparse_gradient", sparse_gradient.size(), tables.size());
  Plan plan;
  std::vector<OptionalTensor> arrays;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t t = feature_tables[i];
    plan.features.push_back({t, parse_mode({"modes", t}, modes[t]), include_last_offset[i],
                             listed_padding(padding[t])});
    arrays.insert(arrays.end(), {ids[i], offsets[i], weights[i]});
  }
  return look_up({plan, tables, arrays});
}

struct Backward {
  Matrix grad;
  Bags bags;
};

// Checks the arguments of a backward op. `checks` must outlive the result, as it may own the bags'
// memory.
Backward read_backward(Call& call, Checks& checks, const Tensor& grad, int64_t num_rows,
                       const BagArguments& arguments) {
  const Matrix source = call.float_rows("grad", grad);
  const Bags& bags = arguments.read(call, checks, num_rows, source.dtype);
  require_shape("grad", grad, {bags.num_bags, source.width});
  checks.run_or_defer();
  return {source, bags};
}

std::tuple<Tensor, Tensor> sparse_grad(const Tensor& grad, int64_t num_rows, const Tensor& ids,
                                       const OptionalTensor& offsets, const OptionalTensor& weights,
                                       const std::string& mode, bool include_last_offset,
                                       PaddingId padding, bool keep_precision) {
  Call call("grad", grad);
  Checks checks(call);
  const auto [source, bags] = read_backward(
      call, checks, grad, num_rows,
      {ids, offsets, weights, parse_mode("mode", mode), include_last_offset, padding});
  const ScalarType type = keep_precision ? sum_type(grad.scalar_type()) : grad.scalar_type();
  const auto result = compact_gradient(call, {call, source, bags, num_rows}, {source.width}, type,
                                       ScalarType::Long);
  return {result.values, result.rows};
}

Tensor dense_grad(const Tensor& grad, int64_t num_rows, const Tensor& ids,
                  const OptionalTensor& offsets, const OptionalTensor& weights,
                  const std::string& mode, bool include_last_offset, PaddingId padding) {
  Call call("grad", grad);
  Checks checks(call);
  const auto [source, bags] = read_backward(
      call, checks, grad, num_rows,
      {ids, offsets, weights, parse_mode("mode", mode), include_last_offset, padding});
  return dense_gradient(call, {call, source, bags, num_rows}, {num_rows, source.width},
                        grad.scalar_type());
}

Tensor weights_grad(const Tensor& grad, const Tensor& table, const Tensor& ids,
                    const OptionalTensor& offsets, const OptionalTensor& weights,
                    const std::string& mode, bool include_last_offset, PaddingId padding) {
  Call call("grad", grad);
  const Matrix rows = read_table(call, "table", table);
  Checks checks(call);
  const auto [source, bags] = read_backward(
      call, checks, grad, rows.rows,
      {ids, offsets, weights, parse_mode("mode", mode), include_last_offset, padding});
  require_type("grad", grad, table.scalar_type());
  require_shape("grad", grad, {bags.num_bags, rows.width});
  Tensor out = call.empty(shape_of(ids), sum_type(table.scalar_type()));
  weight_gradient(call, {source, bags}, rows, out.mutable_data_ptr());
  return out;
}

// Copies the output gradients of many features in one call, for a fused backward pass to keep.
std::vector<Tensor> copy_each(const std::vector<Tensor>& tensors) {
  require(!tensors.empty(), "tensors is empty");
  Call call({"tensors", 0}, tensors[0]);
  std::vector<Matrix> sources;
  std::vector<Tensor> copies;
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    sources.push_back(read_table(call, {"tensors", i}, tensors[i]));
    copies.push_back(call.empty(shape_of(tensors[i]), tensors[i].scalar_type()));
  }
  for_each_job(
      call, std::ssize(tensors), [&](int64_t i) { return sources[i].rows * sources[i].width; },
      [&](int64_t i) { gather_rows(call, sources[i], {}, new_rows(copies[i])); });
  return copies;
}

}  // namespace

TSG_KERNELS(library) {
  implement<embedding_bag>(library, "embedding_bag");
  implement<embedding>(library, "embedding");
  implement<embedding_bag_collection>(library, "embedding_bag_collection");
  implement<copy_each>(library, "_copy_each");
  implement<sparse_grad>(library, "embedding_bag_grad");
  implement<dense_grad>(library, "_embedding_bag_dense_grad");
  implement<weights_grad>(library, "_embedding_bag_weights_grad");
}

}  // namespace tsg
