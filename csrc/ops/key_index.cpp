// The index of a hash table. torch_sparsegrad/nn/_key_index.py decides which key gets which row.
#include "index/key_index.h"

#include <bit>

#include "core/limits.h"
#include "device/device.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"
#include "ops/writes.h"

namespace tsg {
namespace {

// It is read and written where it lies.
void* read_words(Call& call, Name name, const Tensor& words, int64_t width) {
  call.require_usable(name, words);
  require_type(name, words, ScalarType::Long);
  require_dims(name, words, 2);
  require(words.size(0) > 0 && words.size(1) == width && words.is_contiguous(), name, " has shape ",
          ShapeOf{words}, ", but must be contiguous, with some rows of ", width);
  return new_rows(words).data;
}

KeyIndex read_slots(Call& call, const Tensor& slots) {
  auto* data = static_cast<KeySlot*>(read_words(call, "slots", slots, 2));
  const auto size = static_cast<uint64_t>(slots.size(0));
  require(std::has_single_bit(size) && size <= uint64_t{1} << 32, "slots has ", size,
          " rows, but must have a power of two, of at most 2^32");
  return {data, size - 1};
}

Indices one_for_each_key(Call& call, Name name, const Tensor& values, const Tensor& keys) {
  const Indices result = call.indices(name, values);
  require_shape(name, values, shape_of(keys));
  return result;
}

std::tuple<Tensor, Tensor> see_keys(const Tensor& slots, const Tensor& keys,
                                    std::optional<int64_t> padding_key, int64_t now,
                                    const OptionalTensor& seen_before) {
  Call call("the table", slots);
  const KeyIndex index = read_slots(call, slots);
  const Indices given = call.indices("keys", keys);
  require_count("now", now, INT32_MAX);
  int32_t* times = nullptr;
  if (seen_before) {
    call.require_usable("seen_before", *seen_before);
    require_type("seen_before", *seen_before, ScalarType::Int);
    require_shape("seen_before", *seen_before, shape_of(keys));
    require(seen_before->is_contiguous(), "seen_before is not contiguous");
    times = static_cast<int32_t*>(seen_before->mutable_data_ptr());
  }
  const Tensor rows = call.empty(shape_of(keys), ScalarType::Int);
  const Tensor absent = call.empty({}, ScalarType::Long);
  auto* count = static_cast<int64_t*>(absent.mutable_data_ptr());
  zero_bytes(call, count, sizeof(int64_t));
  find_rows(call, index, given, padding_key, now, static_cast<int32_t*>(rows.mutable_data_ptr()),
            count, times);
  return {rows, absent};
}

Tensor rows_of_keys(const Tensor& slots, const Tensor& keys, std::optional<int64_t> padding_key) {
  return std::get<0>(see_keys(slots, keys, padding_key, 0, std::nullopt));
}

std::tuple<Tensor, OptionalTensor> new_keys(const Tensor& keys, const Tensor& rows, bool counted) {
  Call call("keys", keys);
  const Indices given = call.indices("keys", keys);
  const NewKeys found(call, given, one_for_each_key(call, "rows", rows, keys), counted);
  const Tensor distinct = call.empty({found.size()}, ScalarType::Long);
  const Tensor counts = call.empty({counted ? found.size() : 0}, ScalarType::Long);
  found.write(static_cast<int64_t*>(distinct.mutable_data_ptr()),
              static_cast<int64_t*>(counts.mutable_data_ptr()));
  return {distinct, counted ? OptionalTensor(counts) : std::nullopt};
}

// Without `lines`, a key's whole hash stands for its line.
std::tuple<Tensor, Tensor> number(const Tensor& keys, std::optional<int64_t> padding_key,
                                  int64_t lines, int64_t shards) {
  Call call("keys", keys);
  const Indices given = call.indices("keys", keys);
  require_count("lines", lines, INT64_MAX);
  require_shards(shards);
  const Tensor ids = call.empty(shape_of(keys), ScalarType::Long);
  const Tensor counts = call.empty({given.size}, ScalarType::Long);
  number_keys(call, given, padding_key, lines > 0 ? lines : UINT64_MAX, shards,
              static_cast<int64_t*>(ids.mutable_data_ptr()),
              static_cast<int64_t*>(counts.mutable_data_ptr()));
  return {ids, counts};
}

// `counters` has one of every `shards` of the table's `lines`.
Tensor count(const Tensor& counters, const Tensor& keys, const Tensor& counts, int64_t min_count,
             int64_t lines, int64_t shards, bool dry_run) {
  Call call("counters", counters);
  auto* words = static_cast<int64_t*>(read_words(call, "counters", counters, kWordsPerCounterLine));
  const Indices given = call.indices("keys", keys);
  const Indices amounts = one_for_each_key(call, "counts", counts, keys);
  require_count("min_count", min_count, INT32_MAX);
  require_shards(shards);
  require(lines > 0 && (lines - 1) / shards < counters.size(0), "lines is ", lines, ", but ",
          shards, " shard(s) have ", counters.size(0), " each");
  Checks checks(call);
  checks.in_range("counts", amounts, (kMaxIds + 1) * shards, "counts in one call");
  checks.run();
  Tensor out = call.empty(shape_of(keys), ScalarType::Bool);
  (dry_run ? try_counting_keys : count_keys)(call, {words, lines, shards, min_count}, given,
                                             amounts, static_cast<bool*>(out.mutable_data_ptr()));
  return out;
}

void insert(const Tensor& slots, const Tensor& keys, const Tensor& places) {
  Call call("slots", slots);
  const KeyIndex index = read_slots(call, slots);
  const Indices given = call.indices("keys", keys);
  insert_keys(call, index, given, one_for_each_key(call, "places", places, keys));
}

void draw(const Tensor& table, const Tensor& rows, const Tensor& keys, int64_t seed,
          double deviation) {
  Call call("table", table);
  Writes writes(call);
  const Matrix target = writes.target("table", table);
  require_float("table", table);
  const Indices given = call.indices("keys", keys);
  const Indices places = one_for_each_key(call, "rows", rows, keys);
  Checks checks(call);
  checks.in_range("rows", places, target.rows, "the table's rows");
  checks.run();
  draw_rows(call, target, places, given, seed, deviation);
  writes.finish();
}

// For a lookup that changes its table's index, and so must know beforehand that it will succeed.
void check_bags(std::optional<int64_t> num_rows, const Tensor& ids, const OptionalTensor& offsets,
                const OptionalTensor& weights, const std::string& mode, bool include_last_offset,
                std::optional<int64_t> padding) {
  Call call("ids", ids);
  Checks checks(call);
  const BagArguments bags{ids,    offsets, weights, parse_mode("mode", mode), include_last_offset,
                          padding};
  if (num_rows) {
    bags.read(call, checks, *num_rows, DType::kFloat32);
  } else {
    bags.read_but_trust_ids(call, checks, kMaxRows, DType::kFloat32);
  }
  checks.run();
}

}  // namespace

TSG_KERNELS(library) {
  implement<rows_of_keys>(library, "find_rows");
  implement<see_keys>(library, "_see_keys_", "find_rows");
  implement<new_keys>(library, "_new_keys");
  implement<number>(library, "_number_keys", "find_rows");
  implement<count>(library, "_count_keys_");
  implement<insert>(library, "_insert_keys_");
  implement<draw>(library, "_draw_rows_");
  implement<check_bags>(library, "_check_bags", "embedding_bag");
}

}  // namespace tsg
