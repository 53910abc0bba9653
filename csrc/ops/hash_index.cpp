// What a hash table's index does outside `_look_up`: for exported models, shards and eviction.
#include "core/limits.h"
#include "device/device.h"
#include "lookup/indexing.h"
#include "ops/hash_arguments.h"
#include "ops/register.h"
#include "ops/stack_arguments.h"

namespace tsg {
namespace {

template <class T>
T* data_of(const Tensor& made) {
  return static_cast<T*>(made.mutable_data_ptr());
}

// For a bare array of slots.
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

// A stack's input, with the position in `indexes` of each feature's index, or -1 if it has none.
class KeyedInput {
 public:
  KeyedInput(Call& call, const std::vector<int64_t>& feature_indexes, int64_t num_indexes,
             const Tensor& ids, const OptionalTensor& offsets) {
    const int64_t count = std::ssize(feature_indexes);
    require(count > 0, "feature_indexes is empty, but must name at least one feature");
    Checks checks(call);
    const StackInput input =
        StackArguments{ids, offsets, std::nullopt}.read(call, count, DType::kFloat32, checks);
    all_ids = input.bags.ids;
    columns = feature_columns(call, input, count);
    for (int64_t i = 0; i < count; ++i) {
      require(feature_indexes[i] >= -1 && feature_indexes[i] < num_indexes,
              Name("feature_indexes", i), " is ", feature_indexes[i], ", but there are ",
              num_indexes, " indexes");
    }
  }

  Indices all_ids;
  std::vector<KeyColumn> columns;
};

Tensor find_keys(const Tensors& indexes, const std::vector<int64_t>& feature_indexes,
                 const Tensor& ids, const OptionalTensor& offsets) {
  require(!indexes.empty(), "indexes is empty");
  Call call("the table", indexes[0]);
  const KeyedInput input(call, feature_indexes, std::ssize(indexes), ids, offsets);
  const IndexLock lock(/*changes=*/false);
  const std::vector<HashTable> tables = read_indexes(call, indexes);
  // An id that is too large for 32 bits must stay what it is, so that the lookup can name it.
  const bool has_plain = std::ranges::min(feature_indexes) < 0;
  const Tensor rows = call.empty(shape_of(ids), ScalarType::Int);
  Tensor out = has_plain ? call.copy(ids, ScalarType::Long) : rows;
  const auto absent = zeroed<int64_t>(call, 1);
  for_each_job(
      call, std::ssize(feature_indexes),
      [&](int64_t i) { return input.columns[i].size * kProbeWork; },
      [&](int64_t i) {
        if (feature_indexes[i] < 0) {
          return;
        }
        const HashIndex& index = tables[feature_indexes[i]].index;
        find_rows(call, {index.slots(), index.facts.max_rows, index.padding_key()},
                  input.columns[i], data_of<int32_t>(rows), absent.get());
        if (has_plain) {
          widen_rows(call, input.columns[i], data_of<int32_t>(rows), data_of<int64_t>(out));
        }
      });
  return out;
}

// The asking side of a sharded lookup: see number_keys. A feature's label is its index's position.
// It raises whatever the tables themselves would raise at their owners.
std::tuple<Tensor, Tensor> number(const Tensors& matrices, const Tensors& indexes,
                                  const std::vector<int64_t>& places,
                                  const std::vector<bool>& admits, const Tensors& states,
                                  const std::vector<double>& starts,
                                  const std::vector<int64_t>& feature_indexes, const Tensor& ids,
                                  const OptionalTensor& offsets) {
  require(!matrices.empty(), "matrices is empty");
  Call call("the table", matrices[0]);
  const KeyedInput input(call, feature_indexes, std::ssize(admits), ids, offsets);
  const HashTables hashed(call, {matrices, indexes, places, admits, states, starts});
  const Tensor numbers = call.empty(shape_of(ids), ScalarType::Long);
  const Tensor requests = call.empty({input.all_ids.size, 2}, ScalarType::Long);
  if (std::ranges::min(feature_indexes) < 0) {
    copy_indices(call, input.all_ids, new_indices(numbers));
    zero_bytes(call, requests.mutable_data_ptr(), requests.numel() * int64_t{sizeof(int64_t)});
  }
  for_each_job(
      call, std::ssize(feature_indexes),
      [&](int64_t i) { return 2 * input.columns[i].size * kProbeWork; },
      [&](int64_t i) {
        if (const int64_t t = feature_indexes[i]; t >= 0) {
          number_keys(call, hashed.tables[t].index, input.columns[i], t, data_of<int64_t>(numbers),
                      data_of<int64_t>(requests));
        }
      });
  return {numbers, requests};
}

// The owner's side. The first `sizes[0]` keys are for the first table, and so on, and a table with
// a negative size takes no part. A trial changes nothing, and returns the keys that would need
// rows.
std::tuple<Tensor, Tensors> admit(const Tensors& matrices, const Tensors& indexes,
                                  const std::vector<int64_t>& places,
                                  const std::vector<bool>& admits, const Tensors& states,
                                  const std::vector<double>& starts, const Tensor& keys,
                                  const Tensor& counts, const std::vector<int64_t>& sizes,
                                  const std::vector<int64_t>& quotas, bool is_trial) {
  require(!matrices.empty(), "matrices is empty");
  Call call("the table", matrices[0]);
  const Indices given = call.index_vector("keys", keys);
  const Indices amounts = call.index_vector("counts", counts);
  require_type("counts", counts, ScalarType::Long);
  require_shape("counts", counts, {given.size});
  require_length("sizes", sizes.size(), admits.size());
  require_length("quotas", quotas.size(), admits.size());
  Checks checks(call);
  checks.in_range("counts", amounts, kMaxIds + 1, "counts in one call");
  checks.run();
  HashTables hashed(call, {matrices, indexes, places, admits, states, starts});
  const Tensor rows = call.empty({given.size}, ScalarType::Int);
  std::vector<KeyRequest> requests;
  int64_t taken = 0;
  for (int64_t t = 0; t < std::ssize(sizes); ++t) {
    require_count({"quotas", t}, hashed.tables[t].quota = quotas[t], kMaxIds);
    if (sizes[t] >= 0) {
      require_count({"sizes", t}, sizes[t], given.size - taken);
      requests.push_back({t,
                          {given, taken, sizes[t]},
                          data_of<int32_t>(rows),
                          static_cast<const int64_t*>(amounts.data)});
      taken += sizes[t];
    }
  }
  require(taken == given.size, "sizes add up to ", taken, ", but there are ", given.size, " keys");
  Admission admission(call, hashed.tables, requests, is_trial);
  is_trial ? admission.undo() : admission.commit();
  hashed.finish();
  Tensors new_keys;
  for (int64_t t = 0; is_trial && t < std::ssize(sizes); ++t) {
    const Indices own = admission.new_keys(t);
    copy_indices(call, own,
                 new_indices(new_keys.emplace_back(call.empty({own.size}, ScalarType::Long))));
  }
  return {rows, new_keys};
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
  implement<number>(library, "_number_keys", "a sharded lookup");
  implement<admit>(library, "_admit_keys_", "a sharded lookup");
  implement<key_owners>(library, "_key_owners");
  implement<list_keys>(library, "_list_keys", "a hash table");
  implement<replace_keys>(library, "_replace_keys_", "a hash table");
}

}  // namespace tsg
