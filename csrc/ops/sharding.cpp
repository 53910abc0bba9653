// What a rank does with its own rows of a sharded table.
#include "exchange/sharding.h"

#include "core/limits.h"
#include "ops/plan.h"
#include "ops/register.h"
#include "ops/writes.h"

namespace tsg {
namespace {

// Answers queries from this rank's shards. The answers are written to `out` if it is given, and are
// otherwise returned. A Route made the keys and the lengths, so their values are not checked again.
OptionalTensor answer(const std::vector<Tensor>& shards, const std::vector<int64_t>& first_keys,
                      const Tensor& keys, const OptionalTensor& lengths,
                      const OptionalTensor& out) {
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
  const Shape shape{lengths ? sizes.size : given.size, tables[0].width};
  const Tensor answers = out ? *out : call.empty(shape, shards[0].scalar_type());
  call.require_usable("out", answers);
  require_type("out", answers, shards[0].scalar_type());
  require_shape("out", answers, shape);
  require(answers.is_contiguous(), "out must be contiguous");
  answer_queries(call, tables, first_keys, given, sizes, new_rows(answers));
  return out ? std::nullopt : OptionalTensor(answers);
}

// Returns a handle to ResolvedBags with a part for each tensor in `keys`, so that the optimizer's
// step need not check those keys again.
Tensor resolve_queries(const Tensor& like, int64_t num_rows, const Tensors& keys,
                       const std::vector<OptionalTensor>& lengths) {
  Call call("the table", like);
  require_dims("the table", like, 2);
  require_float("the table", like);
  require_count("num_rows", num_rows, kMaxRows);
  require_length("lengths", lengths.size(), keys.size());
  auto resolved = std::make_shared<ResolvedBags>();
  resolved->device_index = like.get_device_index();
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    const OptionalTensor& own = lengths[i];
    const Indices sizes = own ? call.index_vector({"lengths", i}, *own) : Indices();
    const Bags bags = bags_of_queries(call, num_rows, call.index_vector({"keys", i}, keys[i]),
                                      sizes, resolved->memory);
    resolved->parts.push_back(
        {0, num_rows, like.size(1), like.scalar_type(), bags.num_bags, like.size(1), bags});
  }
  return Handles<ResolvedBags>::give(std::move(resolved));
}

// Hashes a sample of `count` rows that lie `step` apart. Rows past the shard's end are left out.
Tensor digest_sample(const Tensor& shard, int64_t first_row, int64_t count, int64_t step) {
  Call call("shard", shard);
  const Matrix rows = call.table("shard", shard);
  require_float("shard", shard);
  require_count("first_row", first_row, kMaxRows);
  require_count("count", count, kMaxIds);
  require(step >= 1 && step <= kMaxRows, "step is ", step, ", but must be in [1, ", kMaxRows, "]");
  const int64_t most =
      rows.width == 0 ? 0 : divide_up(larger<int64_t>(rows.rows - first_row, 0), step);
  Tensor digest = call.empty({1}, ScalarType::Long);
  sample_digest(call, rows, first_row, smaller(count, most), step,
                static_cast<int64_t*>(digest.mutable_data_ptr()));
  return digest;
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
  implement<answer>(library, "_answer_queries_");
  implement<resolve_queries>(library, "_resolve_queries");
  implement<digest_sample>(library, "_sample_digest");
  implement<normal_rows>(library, "_normal_rows_");
}

}  // namespace tsg
