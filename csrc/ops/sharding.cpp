// The local halves of a sharded lookup. torch_sparsegrad/distributed does the exchange.
#include "kernels/sharding.h"

#include "core/limits.h"
#include "kernels/block_copy.h"
#include "kernels/group_by_id.h"
#include "kernels/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"
#include "ops/writes.h"

namespace tsg {
namespace {

// Returns the distinct keys, ascending, and for each feature the position of each id's key among
// them. Padding has the last key of all. The bags are checked whole, so that once this has passed
// on every rank, no lookup can fail on one of them.
std::tuple<Tensor, std::vector<Tensor>> route_ids(const std::vector<int64_t>& table_rows,
                                                  const std::vector<OptionalTensor>& arrays,
                                                  const std::vector<int64_t>& layouts,
                                                  int64_t shards) {
  const ListedBags listed(arrays, layouts, table_rows.size());
  require(listed.size() > 0, "arrays is empty, but must describe at least one feature");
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
  Call call("ids", listed[0].ids);
  Checks checks(call);
  std::vector<Bags> features;
  int64_t total = 0;
  for (int64_t i = 0; i < listed.size(); ++i) {
    features.push_back(listed[i].read(call, checks, table_rows[listed.table(i)], DType::kFloat32));
    total += features.back().num_ids;
  }
  require_count("the number of ids of all features", total, kMaxIds);
  checks.run();

  const auto keys = call.scratch<int64_t>(total);
  const auto all_positions = call.scratch<int32_t>(total);
  std::vector<Tensor> positions;
  std::vector<BlockCopy> copies;
  for (int64_t i = 0, first = 0; i < listed.size(); first += features[i++].num_ids) {
    space.first_row = first_rows[listed.table(i)];
    keys_of_ids(call, features[i], space, keys.get() + first);
    const Tensor& out =
        positions.emplace_back(call.empty(shape_of(listed[i].ids), ScalarType::Int));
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
  const Matrix rows = writes.target("shard", shard);
  require_float("shard", shard);
  fill_normal_rows(call, rows, seed, first_row, row_step);
  writes.finish();
}

}  // namespace

TSG_KERNELS(library) {
  implement<route_ids>(library, "_route_ids");
  implement<normal_rows>(library, "_normal_rows_");
}

}  // namespace tsg
