// What a hash table's index does outside `_look_up`: for exported models, shards and eviction.
#include "core/limits.h"
#include "device/device.h"
#include "ops/hash_arguments.h"
#include "ops/register.h"
#include "ops/stack_arguments.h"

namespace tsg {
namespace {

template <class T>
T* data_of(const Tensor& made) {
  return static_cast<T*>(made.mutable_data_ptr());
}

// Looks keys up in a bare array of slots, which has no IndexFacts before it.
Tensor rows_of_keys(const Tensor& slots, const Tensor& keys, std::optional<int64_t> padding_key) {
  Call call("the table", slots);
  require_type("slots", slots, ScalarType::Long);
  require_dims("slots", slots, 2);
  const auto size = static_cast<uint64_t>(slots.size(0));
  require(slots.size(1) == 2 && slots.is_contiguous(), "slots has shape ", ShapeOf{slots},
          ", but must be contiguous, with rows of 2");
  require(std::has_single_bit(size) && size <= uint64_t{1} << 32, "slots has ", size,
          " rows, but must have a power of two, of at most 2^32");
  const Indices given = call.indices("keys", keys);
  Tensor rows = call.empty(shape_of(keys), ScalarType::Int);
  find_rows(call, {{new_rows(slots).row<KeySlot>(0), size - 1}, kMaxIds, padding_key},
            KeyColumn::all_of(given), data_of<int32_t>(rows), zeroed<int64_t>(call, 1).get());
  return rows;
}

Tensor find_keys(const Tensors& indexes, const std::vector<int64_t>& feature_indexes,
                 const Tensor& ids, const OptionalTensor& offsets) {
  require(!indexes.empty(), "indexes is empty");
  Call call("the table", indexes[0]);
  FaultLog log(call, /*may_defer=*/false);
  require(!feature_indexes.empty(), "feature_indexes is empty, but must name at least one feature");
  require_tables("feature_indexes", feature_indexes, std::ssize(indexes));
  Checks checks(call);
  const StackInput input = StackArguments{ids, offsets, std::nullopt}.read(
      call, std::ssize(feature_indexes), DType::kFloat32, checks, log.record());
  const FeatureColumns columns(call, input, std::ssize(feature_indexes), log.reads());
  log.raise();
  const IndexLock lock(/*changes=*/false);
  const std::vector<HashTable> tables = read_indexes(call, indexes);
  // An id that is too large for 32 bits must stay what it is, so that the lookup can name it.
  const bool has_plain = std::ranges::min(feature_indexes) < 0;
  const Tensor rows = call.empty(shape_of(ids), ScalarType::Int);
  Tensor out = has_plain ? call.copy(ids, ScalarType::Long) : rows;
  const auto absent = zeroed<int64_t>(call, 1);
  for_each_job(
      call, std::ssize(feature_indexes), [&](int64_t i) { return columns[i].size * kProbeWork; },
      [&](int64_t i) {
        if (feature_indexes[i] < 0) {
          return;
        }
        const HashIndex& index = tables[feature_indexes[i]].index;
        find_rows(call, {index.slots(), index.facts.max_rows, index.padding_key()}, columns[i],
                  data_of<int32_t>(rows), absent.get());
        if (has_plain) {
          widen_rows(call, columns[i], data_of<int32_t>(rows), data_of<int64_t>(out));
        }
      });
  return out;
}

Tensor key_owners(const Tensor& keys, int64_t lines, int64_t shards) {
  Call call("keys", keys);
  const Indices given = call.indices("keys", keys);
  require_count("lines", lines, INT64_MAX);
  require_shards(shards);
  Tensor owners = call.empty(shape_of(keys), ScalarType::Long);
  find_owners(call, given, lines, shards, data_of<int64_t>(owners));
  return owners;
}

std::tuple<Tensor, Tensor> list_keys(const Tensor& words) {
  Call call("index", words);
  const IndexLock lock(/*changes=*/false);
  const HashIndex index = read_indexes(call, {words})[0].index;
  const Tensor keys = call.empty({index.facts.end}, ScalarType::Long);
  const Tensor last_seen = call.empty({index.facts.end}, ScalarType::Long);
  index.list_keys(call, data_of<int64_t>(keys), data_of<int64_t>(last_seen));
  return {keys, last_seen};
}

// The caller has checked that the keys are distinct.
void replace_keys(const Tensor& words, const Tensor& keys, const Tensor& rows,
                  const Tensor& last_seen) {
  Call call("index", words);
  const IndexLock lock(/*changes=*/true);
  words.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  HashIndex index = read_indexes(call, {words})[0].index;
  const Indices given = call.index_vector("keys", keys);
  const Indices places = call.index_vector("rows", rows);
  const Indices times = call.index_vector("last_seen", last_seen);
  require_shape("rows", rows, {given.size});
  require_shape("last_seen", last_seen, {given.size});
  bool ascend = false;
  Checks checks(call);
  checks.in_range("rows", places, index.facts.max_rows, "the table's rows");
  checks.in_range("last_seen", times, kLastTime + 1, "times");
  checks.ask_if_increasing(places, &ascend);
  checks.run();
  require(ascend, "rows must ascend");
  index.replace_keys(call, given, places, times);
}

}  // namespace

TSG_KERNELS(library) {
  implement<rows_of_keys>(library, "find_rows");
  implement<find_keys>(library, "find_keys");
  implement<key_owners>(library, "_key_owners");
  implement<list_keys>(library, "_list_keys", "a hash table");
  implement<replace_keys>(library, "_replace_keys_", "a hash table");
}

}  // namespace tsg
