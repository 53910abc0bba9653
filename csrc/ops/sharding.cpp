// What a rank does with its own rows of a sharded table.
#include "exchange/sharding.h"

#include "core/limits.h"
#include "ops/register.h"
#include "ops/writes.h"

namespace tsg {
namespace {

// A Route made the keys and the lengths, so their values are not checked again.
Tensor answer(const std::vector<Tensor>& shards, const std::vector<int64_t>& first_keys,
              const Tensor& keys, const OptionalTensor& lengths) {
  require(!shards.empty(), "shards is empty");
  require_length("first_keys", first_keys.size(), shards.size());
  Call call({"shards", 0}, shards[0]);
  std::vector<Matrix> tables;
  for (int64_t i = 0; i < std::ssize(shards); ++i) {
    const Name name("shards", i);
    tables.push_back(call.float_rows(name, shards[i]));
    require_type(name, shards[i], shards[0].scalar_type());
    require_shape(name, shards[i], {tables[i].rows, tables[0].width});
    require_count({"first_keys", i}, first_keys[i], kMaxRows);
  }
  const Indices given = call.index_vector("keys", keys);
  const Indices sizes = lengths ? call.index_vector("lengths", *lengths) : Indices();
  Tensor out =
      call.empty({lengths ? sizes.size : given.size, tables[0].width}, shards[0].scalar_type());
  answer_queries(call, tables, first_keys, given, sizes, new_rows(out));
  return out;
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
  implement<answer>(library, "_answer_queries");
  implement<normal_rows>(library, "_normal_rows_");
}

}  // namespace tsg
