// A stable radix sort over only the bits in use. The number of groups stays on the device, so a
// fused step never waits for it. The tables of one call are numbered end to end, and sorted once.
#include <cub/device/device_radix_sort.cuh>
#include <utility>

#include "core/limits.h"
#include "cuda/launch.h"
#include "lookup/group_by_id.h"

namespace tsg {
namespace {

// One table's bags, and the arrays of its result.
struct Grouping {
  Bags bags;
  int64_t num_rows;
  DType dtype;
  int32_t* offsets;
  int32_t* entries;
  void* gains;  // null if all are 1
  int64_t* distinct_ids;
  int64_t* live;
  int64_t first_key = 0;  // its place among those that are sorted together
  int64_t first_entry = 0;
};

// An entry that reads no row gets the key after its table's last. The payload is the entry's bag,
// or its position if it has a weight to find again.
template <class Key>
void list_entries(const Context& context, const Grouping& table, Key* keys, int32_t* payloads) {
  const Bags bags = table.bags;
  const int64_t first_key = table.first_key;
  const int64_t rows = table.num_rows;
  for_each(context, bags.num_ids, [=] __device__(int64_t j) {
    const int64_t id = bags.ids[j];
    const bool skipped = bags.skips(id) || id >= rows;
    keys[j] = static_cast<Key>(first_key + (skipped ? rows : id));
    payloads[j] = skipped ? 0 : int32_t(bags.weights != nullptr ? j : bags.bag_containing(j));
  });
}

template <class Key>
void count_groups(const Context& context, const Key* keys, int64_t count, int64_t* groups_before) {
  for_each(context, count + 1, [=] __device__(int64_t j) {
    groups_before[j] = j < count && (j == 0 || keys[j] != keys[j - 1]) ? 1 : 0;
  });
  exclusive_scan(context, groups_before, count + 1);
}

// The pointers are to the table's own part of the sorted entries.
template <class Key, class S>
void write_groups(const Context& context, const Grouping& table, const Key* keys,
                  const int32_t* payloads, const int64_t* groups_before) {
  for_each(context, table.bags.num_ids + 1, [=] __device__(int64_t j) {
    const Bags& bags = table.bags;
    const int64_t count = bags.num_ids;
    const auto is_skipped = [&](int64_t at) {
      return int64_t(keys[at]) - table.first_key == table.num_rows;
    };
    const bool any_skipped = count > 0 && is_skipped(count - 1);
    const int64_t live = groups_before[count] - groups_before[0] - (any_skipped ? 1 : 0);
    if (j >= live) {  // the bags past the live ones are empty
      table.offsets[j] = int32_t(any_skipped ? first_reaching(count, is_skipped) : count);
    }
    if (j == count) {
      *table.live = live;
      return;
    }
    const int64_t group = groups_before[j] - groups_before[0];
    if (group < live && groups_before[j + 1] != groups_before[j]) {
      table.offsets[group] = int32_t(j);
      table.distinct_ids[group] = int64_t(keys[j]) - table.first_key;
    }
    const int64_t payload = payloads[j];
    const int64_t bag = bags.weights != nullptr ? bags.bag_containing(payload) : payload;
    table.entries[j] = is_skipped(j) ? 0 : int32_t(bag);
    if (table.gains != nullptr) {
      static_cast<S*>(table.gains)[j] =
          is_skipped(j) ? 0 : bags.weight<S>(payload) * bags.scale<S>(bag);
    }
  });
}

template <class Key>
void group_keys(const Context& context, const std::vector<Grouping>& tables, int64_t count,
                int key_bits) {
  const auto key_memory = context.scratch<Key>(2 * count);
  const auto payload_memory = context.scratch<int32_t>(2 * count);
  const auto groups_before = context.scratch<int64_t>(count + 1);
  cub::DoubleBuffer<Key> keys(key_memory.get(), key_memory.get() + count);
  cub::DoubleBuffer<int32_t> payloads(payload_memory.get(), payload_memory.get() + count);
  for_each_part(context, std::ssize(tables), [&](int64_t i) {
    const int64_t first = tables[i].first_entry;
    list_entries(context, tables[i], keys.Current() + first, payloads.Current() + first);
  });
  if (count > 0) {
    run_cub(context, [&](void* memory, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, payloads, static_cast<int>(count),
                                             0, key_bits, stream_of(context));
    });
  }
  count_groups(context, keys.Current(), count, groups_before.get());
  for_each_part(context, std::ssize(tables), [&](int64_t i) {
    const int64_t first = tables[i].first_entry;
    with_sum_type(tables[i].dtype, [&]<class S>() {
      write_groups<Key, S>(context, tables[i], keys.Current() + first, payloads.Current() + first,
                           groups_before.get() + first);
    });
  });
}

// Sorts as many tables at a time as a position and a key can count.
void start_groupings(const Context& context, StepItems items) {
  while (!items.empty()) {
    std::vector<Grouping> tables;
    int64_t keys = 0;
    int64_t entries = 0;
    for (; !items.empty(); items = items.subspan(1)) {
      Grouping table = *static_cast<const Grouping*>(items[0].get());
      if (!tables.empty() && (entries + table.bags.num_ids > kMaxIds || keys > kMaxRows)) {
        break;
      }
      table.first_key = std::exchange(keys, keys + table.num_rows + 1);
      table.first_entry = std::exchange(entries, entries + table.bags.num_ids);
      tables.push_back(table);
    }
    const int bits = bit_length(static_cast<uint64_t>(larger<int64_t>(keys - 1, 1)));
    (bits <= 32 ? group_keys<uint32_t> : group_keys<uint64_t>)(context, tables, entries, bits);
  }
}

}  // namespace

Groups group_by_id(const Context& context, const Bags& bags, int64_t num_rows, DType dtype,
                   std::span<const Section> /*sections*/) {
  const int64_t count = bags.num_ids;
  const auto wide = context.scratch<int64_t>(count + 1);
  const auto narrow = context.scratch<int32_t>(2 * count + 1);
  const auto gains = bags.has_gains() ? context.allocate(count, sum_bytes(dtype)) : nullptr;
  const Grouping table{bags,         num_rows,    dtype,      narrow.get() + count,
                       narrow.get(), gains.get(), wide.get(), wide.get() + count};
  submit(context, start_groupings, std::make_shared<Grouping>(table));

  Groups groups;
  groups.bags = single_entry_bags(count, Indices(table.entries, count));
  groups.bags.offsets = Indices(table.offsets, count + 1);
  groups.bags.weights = table.gains;
  groups.distinct_ids = Indices(table.distinct_ids, count);
  groups.live_bags = table.live;
  groups.memory = {wide, narrow, gains};
  return groups;
}

}  // namespace tsg
