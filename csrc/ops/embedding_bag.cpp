// The pooled lookup, for one table or many, and its gradients.
#include "kernels/bag_gains.h"
#include "kernels/device.h"
#include "kernels/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"
#include "ops/row_gradient.h"

namespace tsg {
namespace {

using Padding = std::optional<int64_t>;

Matrix read_table(Call& call, Name name, const Tensor& table) {
  const Matrix matrix = call.table(name, table);
  require_dims(name, table, 2);
  require_float(name, table);
  return matrix;
}

struct Pooled {
  Tensor out;
  Bags bags;
};

Pooled look_up(Call& call, const Tensor& table, const BagArguments& arguments) {
  Checks checks(call);
  const Matrix source = read_table(call, "table", table);
  const Bags& bags = arguments.read(call, checks, source.rows, source.dtype);
  checks.run();
  const Tensor out = call.empty({bags.num_bags, source.width}, table.scalar_type());
  Lookup(call, source, bags).write(new_rows(out));
  return {out, bags};
}

Tensor embedding_bag(const Tensor& table, const Tensor& ids, const OptionalTensor& offsets,
                     const OptionalTensor& weights, const std::string& mode, bool closed,
                     Padding padding, bool /*sparse_gradient*/) {
  Call call("table", table);
  return look_up(call, table,
                 {ids, offsets, weights, parse_combiner("mode", mode), closed, padding})
      .out;
}

// Also copies the ids and the offsets for a deferred gradient, in 32 bits where they fit. Absent
// offsets come back empty.
std::tuple<Tensor, Tensor, Tensor> embedding_bag_and_copies(const Tensor& table, const Tensor& ids,
                                                            const OptionalTensor& offsets,
                                                            const std::string& mode, bool closed,
                                                            Padding padding) {
  Call call("table", table);
  const auto [out, bags] = look_up(
      call, table, {ids, offsets, std::nullopt, parse_combiner("mode", mode), closed, padding});
  const bool narrow = table.size(0) <= int64_t{1} << 31;
  const Tensor own_ids = call.empty(shape_of(ids), narrow ? ScalarType::Int : ScalarType::Long);
  const Tensor own_offsets = call.empty({offsets ? offsets->numel() : 0}, ScalarType::Int);
  copy_indices(call, bags.ids, new_indices(own_ids));
  write_offsets(call, bags, new_indices(own_offsets));
  return {out, own_ids, own_offsets};
}

std::vector<Tensor> embedding_bag_collection(
    const std::vector<Tensor>& tables, const std::vector<int64_t>& feature_tables,
    const std::vector<Tensor>& ids, const std::vector<OptionalTensor>& offsets,
    const std::vector<OptionalTensor>& weights, const std::vector<std::string>& modes,
    const std::vector<bool>& closed, const std::vector<int64_t>& padding,
    const std::vector<bool>& sparse_gradient) {
  require_features(feature_tables, tables.size(), ids.size(), offsets.size(), weights.size());
  require_length("modes", modes.size(), tables.size());
  require_length("include_last_offset", closed.size(), ids.size());
  require_length("padding_idx", padding.size(), tables.size());
  require_length("sparse_gradient", sparse_gradient.size(), tables.size());
  Call call({"tables", 0}, tables[0]);
  Checks checks(call);
  std::vector<Matrix> sources;
  std::vector<const Bags*> bags;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t t = feature_tables[i];
    const Matrix& source = sources.emplace_back(read_table(call, {"tables", t}, tables[t]));
    const BagArguments arguments{ids[i],     offsets[i],
                                 weights[i], parse_combiner({"modes", t}, modes[t]),
                                 closed[i],  listed_padding(padding[t]),
                                 i};
    bags.push_back(&arguments.read(call, checks, source.rows, source.dtype));
  }
  checks.run();
  std::vector<Tensor> outputs;
  outputs.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    outputs.push_back(
        call.empty({bags[i]->num_bags, sources[i].width}, tables[feature_tables[i]].scalar_type()));
  }
  for_each_job(
      call, std::ssize(ids), [&](int64_t i) { return pooling_work(*bags[i], sources[i]); },
      [&](int64_t i) { Lookup(call, sources[i], *bags[i]).write(new_rows(outputs[i])); });
  return outputs;
}

struct Backward {
  Matrix grad;
  Bags bags;
};

Backward read_backward(Call& call, const Tensor& grad, int64_t num_rows,
                       const BagArguments& arguments) {
  Checks checks(call);
  const Matrix source = call.float_rows("grad", grad);
  const Bags& bags = arguments.read(call, checks, num_rows, source.dtype);
  require_shape("grad", grad, {bags.num_bags, source.width});
  checks.run();
  return {source, bags};
}

std::tuple<Tensor, Tensor> sparse_grad(const Tensor& grad, int64_t num_rows, const Tensor& ids,
                                       const OptionalTensor& offsets, const OptionalTensor& weights,
                                       const std::string& mode, bool closed, Padding padding,
                                       bool keep_precision) {
  Call call("grad", grad);
  const auto [source, bags] = read_backward(
      call, grad, num_rows, {ids, offsets, weights, parse_combiner("mode", mode), closed, padding});
  const ScalarType type = keep_precision ? sum_type(grad.scalar_type()) : grad.scalar_type();
  const auto result = compact_gradient(call, {call, source, bags, num_rows}, {source.width}, type,
                                       ScalarType::Long);
  return {result.values, result.rows};
}

Tensor dense_grad(const Tensor& grad, int64_t num_rows, const Tensor& ids,
                  const OptionalTensor& offsets, const OptionalTensor& weights,
                  const std::string& mode, bool closed, Padding padding) {
  Call call("grad", grad);
  const auto [source, bags] = read_backward(
      call, grad, num_rows, {ids, offsets, weights, parse_combiner("mode", mode), closed, padding});
  return dense_gradient(call, {call, source, bags, num_rows}, {num_rows, source.width},
                        grad.scalar_type());
}

Tensor weights_grad(const Tensor& grad, const Tensor& table, const Tensor& ids,
                    const OptionalTensor& offsets, const OptionalTensor& weights,
                    const std::string& mode, bool closed, Padding padding) {
  Call call("grad", grad);
  const Matrix rows = read_table(call, "table", table);
  const auto [source, bags] =
      read_backward(call, grad, rows.rows,
                    {ids, offsets, weights, parse_combiner("mode", mode), closed, padding});
  require_type("grad", grad, table.scalar_type());
  require_shape("grad", grad, {bags.num_bags, rows.width});
  Tensor out = call.empty(shape_of(ids), sum_type(table.scalar_type()));
  weight_gradient(call, source, rows, bags, out.mutable_data_ptr());
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<embedding_bag>(library, "embedding_bag");
  implement<embedding_bag_and_copies>(library, "_embedding_bag_and_copies", "embedding_bag");
  implement<embedding_bag_collection>(library, "embedding_bag_collection");
  implement<sparse_grad>(library, "embedding_bag_grad");
  implement<dense_grad>(library, "_embedding_bag_dense_grad");
  implement<weights_grad>(library, "_embedding_bag_weights_grad");
}

}  // namespace tsg
