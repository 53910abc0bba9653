// The pooled lookup in a table that keeps only its non-zero rows.
#include "index/compact.h"

#include "lookup/pool.h"
#include "ops/bag_arguments.h"
#include "ops/compact_arguments.h"
#include "ops/register.h"

namespace tsg {
namespace {

// The lookups of one call. Finding an id's row checks it, so that is left until then.
class CompactLookups {
 public:
  CompactLookups(Name name, const Tensor& first_rows) : call_(name, first_rows) {}

  void add(Name name, const Tensor& rows, const Tensor& coarse, const Tensor& fine,
           int64_t num_embeddings, const BagArguments& arguments) {
    const Matrix source = call_.float_rows(name, rows);
    require_dims(name, rows, 2);
    require_count("padding_idx", arguments.padding_idx.value_or(0), INT64_MAX);
    const Bags& bags = arguments.read_but_trust_ids(call_, checks_, num_embeddings, source.dtype);
    features_.push_back({source, rows.scalar_type(), &bags, arguments.index,
                         read_compact_index(call_, coarse, fine, num_embeddings, source)});
  }

  Tensors run() {
    checks_.run();
    Tensors outputs;
    for (const Feature& feature : features_) {
      outputs.push_back(call_.empty({feature.bags->num_bags, feature.rows.width}, feature.type));
    }
    const int64_t count = std::ssize(features_);
    const auto missed = zeroed<int64_t>(call_, count);
    const auto work = [&](int64_t i) {
      return pooling_work(*features_[i].bags, features_[i].rows);
    };
    for_each_job(call_, count, work, [&](int64_t i) {
      const Feature& feature = features_[i];
      pool_compact(call_, feature.index, feature.rows, *feature.bags, new_rows(outputs[i]),
                   missed.get() + i);
    });
    if (const auto first = first_to_miss(call_, missed.get(), count)) {
      const Feature& feature = features_[*first];
      checks_.in_range({"ids", feature.position}, feature.bags->ids,
                       int64_t(feature.index.num_embeddings), "the table's rows");
      checks_.run();
      fail_damaged(feature.index);
    }
    return outputs;
  }

 private:
  struct Feature {
    Matrix rows;
    ScalarType type;
    const Bags* bags;  // the checks own them
    int64_t position;
    CompactIndex index;
  };

  Call call_;
  Checks checks_{call_};
  std::vector<Feature> features_;
};

Tensor compact_embedding_bag(const Tensor& rows, const Tensor& coarse, const Tensor& fine,
                             int64_t num_embeddings, const Tensor& ids,
                             const OptionalTensor& offsets, const OptionalTensor& weights,
                             const std::string& mode, bool include_last_offset,
                             std::optional<int64_t> padding) {
  CompactLookups lookups("rows", rows);
  lookups.add("rows", rows, coarse, fine, num_embeddings,
              {ids, offsets, weights, parse_mode("mode", mode), include_last_offset, padding});
  return lookups.run()[0];
}

Tensors compact_collection(const Tensors& rows, const Tensors& coarse, const Tensors& fine,
                           const std::vector<int64_t>& num_embeddings,
                           const std::vector<int64_t>& feature_tables, const Tensors& ids,
                           const std::vector<OptionalTensor>& offsets,
                           const std::vector<OptionalTensor>& weights,
                           const std::vector<std::string>& modes,
                           const std::vector<bool>& include_last_offset,
                           const std::vector<int64_t>& padding) {
  require_features(feature_tables, rows.size(), ids.size(), offsets.size(), weights.size());
  require_length("coarse", coarse.size(), rows.size());
  require_length("fine", fine.size(), rows.size());
  require_length("num_embeddings", num_embeddings.size(), rows.size());
  require_length("modes", modes.size(), rows.size());
  require_length("include_last_offset", include_last_offset.size(), ids.size());
  require_length("padding_idx", padding.size(), rows.size());
  CompactLookups lookups({"rows", 0}, rows[0]);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t t = feature_tables[i];
    lookups.add({"rows", t}, rows[t], coarse[t], fine[t], num_embeddings[t],
                {ids[i], offsets[i], weights[i], parse_mode({"modes", t}, modes[t]),
                 include_last_offset[i], listed_padding(padding[t]), i});
  }
  return lookups.run();
}

}  // namespace

TSG_KERNELS(library) {
  implement<compact_embedding_bag>(library, "compact_embedding_bag");
  implement<compact_collection>(library, "compact_embedding_bag_collection");
}

}  // namespace tsg
