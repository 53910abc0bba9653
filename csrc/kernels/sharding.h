// Tables whose row i lives on shard i % shards.
#pragma once

#include "core/bags.h"
#include "kernels/context.h"

namespace tsg {

// A row's key is shard * shard_rows + first_row + id / shards, so sorted keys go shard by shard.
struct KeySpace {
  int64_t shards;
  int64_t shard_rows;  // of all the tables, end to end
  int64_t first_row;   // of this table among them

  TSG_HOST_DEVICE int64_t padding_key() const { return shards * shard_rows; }
};

void keys_of_ids(const Context& context, const Bags& bags, const KeySpace& space, int64_t* keys);

// out[position] = group, for each position that the grouped bags list.
void group_of_each_position(const Context& context, const Bags& grouped, int32_t* out);

// Standard normal values that depend on the seed, the row's id and the column alone. Row r of the
// shard has the id first_row + r * row_step.
void fill_normal_rows(const Context& context, const Matrix& shard, uint64_t seed,
                      uint64_t first_row, uint64_t row_step);

}  // namespace tsg
