// The local halves of a sharded lookup. torch_sparsegrad/distributed does the exchange.
#include "kernels/sharding.h"

#include "core/limits.h"
#include "kernels/block_copy.h"
#include "kernels/group_by_id.h"
#include "kernels/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"
#include "ops/update_arguments.h"

namespace tsg {
namespace {

// Returns the distinct keys, ascending, and for each feature the position of each id's key among
// them. Padding has the last key of all. The bags are checked whole, so that once this has passed
// on every rank, no lookup can fail on one of them.
std::tuple<Tensor, std::vector<Tensor>> route_ids(
    const std::vector<int64_t>& table_rows, const std::vector<int64_t>& feature_tables,
    const std::vector<Tensor>& ids, const std::vector<OptionalTensor>& offsets,
    const std::vector<OptionalTensor>& weights, const std::vector<bool>& closed,
    const std::vector<int64_t>& padding, int64_t shards) {
  require_features(feature_tables, table_rows.size(), ids.size(), offsets.size(), weights.size());
  require_length("include_last_offset", closed.size(), ids.size());
  require_length("padding_idx", padding.size(), table_rows.size());
  require(shards >= 1 && shards <= kMaxShards, "num_shards is ", shards, ", but must be in [1, ",
          kMaxShards, "]");
  std::vector<int64_t> first_rows;
  KeySpace space{shards, 0, 0};
  for (const int64_t rows : table_rows) {
    require_count("the number of rows", rows, kMaxRows);
    first_rows.push_back(
        std::exchange(space.shard_rows, space.shard_rows + divide_up(rows, shards)));
    require_count("the number of rows of all tables", space.padding_key(), kMaxRows - 1);
  }
  Call call("ids", ids[0]);
  Checks checks(call);
  std::vector<Bags> features;
  int64_t total = 0;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t table = feature_tables[i];
    const BagArguments arguments{ids[i],
                                 offsets[i],
                                 weights[i],
                                 Combiner::kSum,
                                 closed[i],
                                 listed_padding(padding[table]),
                                 ids.size() == 1 ? -1 : i};
    total += features.emplace_back(arguments.read(call, checks, table_rows[table], DType::kFloat32))
                 .num_ids;
  }
  require_count("the number of ids of all features", total, kMaxIds);
  checks.run();

  const auto keys = call.scratch<int64_t>(total);
  const auto all_positions = call.scratch<int32_t>(total);
  std::vector<Tensor> positions;
  std::vector<BlockCopy> copies;
  for (int64_t i = 0, first = 0; i < std::ssize(ids); first += features[i++].num_ids) {
    space.first_row = first_rows[feature_tables[i]];
    keys_of_ids(call, features[i], space, keys.get() + first);
    const Tensor& out = positions.emplace_back(call.empty(shape_of(ids[i]), ScalarType::Int));
    copies.push_back({out.mutable_data_ptr(), all_positions.get() + first, features[i].num_ids});
  }
  Groups groups = group_by_id(call, single_entry_bags(total, Indices(keys.get(), total)),
                              space.padding_key() + 1, DType::kFloat32);
  const Tensor distinct = call.empty({groups.settle_count(call)}, ScalarType::Long);
  copy_indices(call, groups.distinct_ids, new_indices(distinct));
  group_of_each_position(call, groups.bags, all_positions.get());
  copy_blocks(call, copies, sizeof(int32_t));
  return {distinct, positions};
}

void normal_rows(const Tensor& shard, int64_t seed, int64_t first_row, int64_t row_step) {
  Call call("shard", shard);
  Writes writes(call);
  fill_normal_rows(call, read_parameter(writes, "shard", shard), seed, first_row, row_step);
  writes.finish();
}

}  // namespace

TSG_KERNELS(library) {
  implement<route_ids>(library, "_route_ids");
  implement<normal_rows>(library, "_normal_rows_");
}

}  // namespace tsg
