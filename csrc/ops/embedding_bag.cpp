// The lookup, for one table or many, and its gradients.
#include <utility>

#include "core/limits.h"
#include "device/device.h"
#include "lookup/bag_gains.h"
#include "lookup/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"
#include "ops/row_gradient.h"

namespace tsg {
namespace {

using PaddingId = std::optional<int64_t>;

constexpr std::string_view kUnpooled = "unpooled";

Matrix read_table(Call& call, Name name, const Tensor& table) {
  const Matrix matrix = call.table(name, table);
  require_dims(name, table, 2);
  require_float(name, table);
  return matrix;
}

// The lookups of one call. All are checked before any is run.
class Lookups {
 public:
  Lookups(Name name, const Tensor& first_table) : call_(name, first_table) {}

  // `own_ids` gets a copy of the ids, which the lookup then reads in their place.
  void add(Name name, const Tensor& table, const BagArguments& arguments, Indices own_ids = {}) {
    const Matrix rows = read_table(call_, name, table);
    checks_.concern(rows.data);
    const Bags& bags = arguments.read(call_, checks_, rows.rows, rows.dtype, own_ids);
    if (own_ids.present()) {
      require_id_type(own_ids.is_int64 ? ScalarType::Long : ScalarType::Int, rows.rows);
    }
    features_.push_back(
        {rows, table.scalar_type(), &bags, arguments.mode ? nullptr : &arguments.ids});
  }

  std::vector<Tensor> run() {
    checks_.run_or_defer();
    std::vector<Tensor> outputs;
    outputs.reserve(features_.size());
    for (const Feature& feature : features_) {
      Shape shape = feature.unpooled_ids != nullptr ? shape_of(*feature.unpooled_ids)
                                                    : Shape{feature.bags->num_bags};
      shape.push_back(feature.table.width);
      outputs.push_back(call_.empty(shape, feature.type));
    }
    const auto work = [&](int64_t i) {
      return pooling_work(*features_[i].bags, features_[i].table);
    };
    for_each_job(call_, std::ssize(features_), work, [&](int64_t i) {
      const Feature& feature = features_[i];
      const Matrix out = new_rows(outputs[i], outputs[i].dim() - 1);
      const Bags& bags = *feature.bags;
      if (feature.unpooled_ids != nullptr) {  // padding reads its stored row, as in torch
        gather_rows(call_, feature.table, bags.ids, out);
      } else {
        Lookup(call_, feature.table, bags).write(out);
      }
    });
    return outputs;
  }

  Tensor new_copy(const Shape& shape, ScalarType id_type) const {
    require_id_type(id_type, 0);
    return call_.empty(shape, id_type);
  }

  // Feature i's go to `place(i)`. Call `run` first, which checks them.
  template <class Place>
  void copy_offsets(const Place& place) const {
    for_each_part(call_, std::ssize(features_),
                  [&](int64_t i) { write_offsets(call_, *features_[i].bags, place(i)); });
  }

 private:
  struct Feature {
    Matrix table;
    ScalarType type;
    const Bags* bags;            // the checks own them
    const Tensor* unpooled_ids;  // null if it is pooled
  };

  Call call_;
  Checks checks_{call_};
  std::vector<Feature> features_;
};

Tensor look_up_one(const Tensor& table, const BagArguments& arguments) {
  Lookups lookups("table", table);
  lookups.add("table", table, arguments);
  return lookups.run()[0];
}

Tensor embedding_bag(const Tensor& table, const Tensor& ids, const OptionalTensor& offsets,
                     const OptionalTensor& weights, const std::string& mode,
                     bool include_last_offset, PaddingId padding, bool /*sparse_gradient*/) {
  return look_up_one(
      table, {ids, offsets, weights, parse_mode("mode", mode), include_last_offset, padding});
}

Tensor embedding(const Tensor& table, const Tensor& ids, PaddingId padding,
                 bool /*sparse_gradient*/) {
  return look_up_one(table, {ids, std::nullopt, std::nullopt, std::nullopt, false, padding});
}

// Either of the two above, as the modules call it. With `id_type` it also returns copies of the ids
// and the offsets, for a backward pass.
std::tuple<Tensor, OptionalTensor, OptionalTensor> look_up(
    const Tensor& table, const Tensor& ids, const OptionalTensor& offsets,
    const OptionalTensor& weights, const std::string& mode, bool include_last_offset,
    PaddingId padding, std::optional<ScalarType> id_type) try {
  Lookups lookups("table", table);
  const auto pooling = mode == kUnpooled ? std::nullopt : std::optional(parse_mode("mode", mode));
  OptionalTensor own_ids;
  OptionalTensor own_offsets;
  if (id_type && ids.defined() && ids.numel() <= kMaxIds) {  // or else the next line refuses it
    own_ids = lookups.new_copy(shape_of(ids), *id_type);
  }
  lookups.add("table", table, {ids, offsets, weights, pooling, include_last_offset, padding},
              own_ids ? new_indices(*own_ids) : Indices());
  const Tensor out = lookups.run()[0];
  if (id_type && offsets) {
    own_offsets = lookups.new_copy(shape_of(*offsets), *id_type);
    lookups.copy_offsets([&](int64_t /*only*/) { return new_indices(*own_offsets); });
  }
  return {out, own_ids, own_offsets};
} catch (...) {
  rethrow_with_prefix(mode == kUnpooled ? "embedding: " : "embedding_bag: ");
}

// The same for many features. One vector holds the copies: the ids, then the offsets, of each.
std::tuple<std::vector<Tensor>, OptionalTensor> look_up_many(
    const std::vector<Tensor>& tables, const std::vector<OptionalTensor>& arrays,
    const std::vector<int64_t>& layouts, std::optional<ScalarType> id_type) {
  const ListedBags features(arrays, layouts, tables.size());
  require(features.size() > 0, "arrays is empty, but must describe at least one feature");
  Lookups lookups({"tables", 0}, tables[0]);
  std::vector<int64_t> starts{0};
  for (int64_t i = 0; i < features.size(); ++i) {
    const BagArguments bags = features[i];
    require_count({"the number of ids", i}, bags.ids.numel(), kMaxIds);
    starts.push_back(starts.back() + bags.ids.numel());
    starts.push_back(starts.back() + (bags.offsets ? bags.offsets->numel() : 0));
  }
  const OptionalTensor copies =
      id_type ? OptionalTensor(lookups.new_copy({starts.back()}, *id_type)) : std::nullopt;
  const Indices all = copies ? new_indices(*copies) : Indices();
  const auto part = [&](int64_t i) { return copies ? all.part(starts[i], starts[i + 1]) : all; };
  for (int64_t i = 0; i < features.size(); ++i) {
    lookups.add({"tables", features.table(i)}, tables[features.table(i)], features[i], part(2 * i));
  }
  std::vector<Tensor> outputs = lookups.run();
  if (copies) {
    lookups.copy_offsets([&](int64_t i) { return part(2 * i + 1); });
  }
  return {std::move(outputs), copies};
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
  Lookups lookups({"tables", 0}, tables[0]);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t t = feature_tables[i];
    lookups.add({"tables", t}, tables[t],
                {ids[i], offsets[i], weights[i], parse_mode({"modes", t}, modes[t]),
                 include_last_offset[i], listed_padding(padding[t]), i});
  }
  return lookups.run();
}

struct Backward {
  Matrix grad;
  Bags bags;
};

// `checks` may come to own the bags' memory.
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

// The gradients of many features, for a fused backward pass to keep.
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
  implement<look_up>(library, "_look_up", "");
  implement<look_up_many>(library, "_look_up_many", "embedding_bag_collection");
  implement<embedding_bag_collection>(library, "embedding_bag_collection");
  implement<copy_each>(library, "_copy_each");
  implement<sparse_grad>(library, "embedding_bag_grad");
  implement<dense_grad>(library, "_embedding_bag_dense_grad");
  implement<weights_grad>(library, "_embedding_bag_weights_grad");
}

}  // namespace tsg
