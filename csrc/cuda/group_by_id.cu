// Groups entries by id with a stable radix sort over only the bits in use. The number of groups
// stays on the device, so a fused step never waits for it. The tables of one call get consecutive
// ranges of sort keys, and share one sort.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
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
  void* gains;  // null if all gains are 1
  int64_t* distinct_ids;
  int64_t* live;
  int32_t* bag_of_entry;  // scratch for bags with weights, and otherwise null
  // Where this table's keys and entries start, among the tables that share a sort.
  int64_t first_key = 0;
  int64_t first_entry = 0;
};

// Writes each entry's sort key and its bag. An entry that reads no row gets the key after its
// table's last row, so it sorts last. The sort's payload is the entry's bag. With weights, the
// payload is the entry's position instead, by which the weight is found after the sort.
template <class Key>
struct ListEntries {
  static constexpr int64_t kChunk = 256;  // a longer bag is filled by several groups of lanes

  Bags bags;
  int64_t first_key;
  int64_t rows;
  int lane_bits;
  Key* keys;
  int32_t* bag_of_entry;
  int32_t* positions;  // null without weights

  __device__ void operator()(int64_t thread, int64_t threads) const {
    const bool fills_by_bag = bags.offsets.present();
    const int64_t filled = fills_by_bag ? bags.begin(bags.num_bags) : 0;
    for (int64_t j = thread; j < bags.num_ids; j += threads) {
      const int64_t id = bags.ids[j];
      keys[j] = static_cast<Key>(first_key + (bags.skips(id) || id >= rows ? rows : id));
      if (positions != nullptr) {
        positions[j] = int32_t(j);
      }
      if (j >= filled) {  // entries after the last bag read no row
        bag_of_entry[j] = fills_by_bag ? 0 : int32_t(bags.bag_containing(j));
      }
    }
    const int64_t chunks = fills_by_bag ? bags.num_bags + divide_up(filled, kChunk) : 0;
    const int lanes = 1 << lane_bits;
    for (int64_t i = thread >> lane_bits; i < chunks; i += threads >> lane_bits) {
      const Chunk chunk =
          i < bags.num_bags ? Chunk{i, bags.begin(i), smaller(bags.begin(i) + kChunk, bags.end(i))}
                            : later_chunk_in(bags, i - bags.num_bags, kChunk);
      for (int64_t j = chunk.begin + (thread & (lanes - 1)); j < chunk.end; j += lanes) {
        bag_of_entry[j] = int32_t(chunk.bag);
      }
    }
  }
};

template <class Key>
void list_entries(const Context& context, const Grouping& table, Key* keys, int32_t* payloads) {
  const Bags& bags = table.bags;
  const int bits = lane_bits_for(1 + bags.num_ids / larger<int64_t>(bags.num_bags, 1));
  const bool has_weights = table.bag_of_entry != nullptr;
  launch(context, bags.num_ids,
         ListEntries<Key>{bags, table.first_key, table.num_rows, bits, keys,
                          has_weights ? table.bag_of_entry : payloads,
                          has_weights ? payloads : nullptr});
}

template <class Key>
void count_groups(const Context& context, const Key* keys, int64_t count, int32_t* groups_before) {
  for_each(context, count + 1, [=] __device__(int64_t j) {
    groups_before[j] = j < count && (j == 0 || keys[j] != keys[j - 1]) ? 1 : 0;
  });
  run_cub(context, [&](void* memory, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(memory, bytes, groups_before, groups_before, count + 1,
                                         stream_of(context));
  });
}

// Writes one table's result. The pointers are to that table's part of the sorted entries.
template <class Key, class S>
void write_groups(const Context& context, const Grouping& table, const Key* keys,
                  const int32_t* payloads, const int32_t* groups_before) {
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
    const int64_t bag = table.bag_of_entry != nullptr ? table.bag_of_entry[payload] : payload;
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
  const auto groups_before = context.scratch<int32_t>(count + 1);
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

// Puts as many tables into each sort as fit without overflowing its positions or its keys.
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
  const auto bag_of_entry = bags.weights != nullptr ? context.scratch<int32_t>(count) : nullptr;
  const Grouping table{bags,
                       num_rows,
                       dtype,
                       narrow.get() + count,
                       narrow.get(),
                       gains.get(),
                       wide.get(),
                       wide.get() + count,
                       bag_of_entry.get()};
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
