// A stable radix sort over only the bits in use. The number of groups stays on the device, so a
// fused step never waits for it.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/launch.h"
#include "kernels/group_by_id.h"

namespace tsg {
namespace {

// Padding gets the key `num_rows`, which sorts last. The payload is the entry's bag, or its
// position if it has a weight to find again.
template <class Key>
void list_entries(const Context& context, const Bags& bags, int64_t num_rows, Key* keys,
                  int32_t* payloads) {
  for_each(context, bags.num_ids, [=] __device__(int64_t j) {
    const int64_t id = bags.ids[j];
    keys[j] = static_cast<Key>(bags.skips(id) ? num_rows : id);
    payloads[j] = static_cast<int32_t>(bags.weights != nullptr ? j : bags.bag_containing(j));
  });
}

template <class Key>
void find_groups(const Context& context, const Key* keys, int64_t count, int64_t num_rows,
                 int32_t* offsets, int64_t* distinct_ids, int64_t* live) {
  const auto memory = context.scratch<int64_t>(count + 1);
  int64_t* groups_before = memory.get();
  for_each(context, count + 1, [=] __device__(int64_t j) {
    groups_before[j] = j < count && (j == 0 || keys[j] != keys[j - 1]) ? 1 : 0;
  });
  exclusive_scan(context, groups_before, count + 1);
  for_each(context, count + 1, [=] __device__(int64_t j) {
    const int64_t group = groups_before[j];
    if (j == count) {
      offsets[group] = static_cast<int32_t>(count);
      *live = count > 0 && static_cast<int64_t>(keys[count - 1]) == num_rows ? group - 1 : group;
    } else if (groups_before[j + 1] != group) {
      offsets[group] = static_cast<int32_t>(j);
      distinct_ids[group] = static_cast<int64_t>(keys[j]);
    }
  });
  // The bags past the live ones become empty, the padding's among them.
  for_each(context, count + 1, [=] __device__(int64_t group) {
    if (group > *live) {
      offsets[group] = offsets[*live];
    }
  });
}

// Also turns each payload into a bag.
template <class S>
void write_gains(const Context& context, const Bags& bags, int32_t* payloads, S* gains) {
  for_each(context, bags.num_ids, [=] __device__(int64_t j) {
    const int64_t payload = payloads[j];
    const int64_t bag = bags.weights != nullptr ? bags.bag_containing(payload) : payload;
    payloads[j] = static_cast<int32_t>(bag);
    gains[j] = bags.weight<S>(payload) * bags.scale<S>(bag);
  });
}

template <class Key>
Groups group_keys(const Context& context, const Bags& bags, int64_t num_rows, int key_bits,
                  DType dtype) {
  const int64_t count = bags.num_ids;
  const auto key_memory = context.scratch<Key>(2 * count);
  const auto payload_memory = context.scratch<int32_t>(2 * count);
  cub::DoubleBuffer<Key> keys(key_memory.get(), key_memory.get() + count);
  cub::DoubleBuffer<int32_t> payloads(payload_memory.get(), payload_memory.get() + count);
  list_entries(context, bags, num_rows, keys.Current(), payloads.Current());
  if (count > 0) {
    run_cub(context, [&](void* memory, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, payloads, static_cast<int>(count),
                                             0, key_bits, stream_of(context));
    });
  }

  const auto offsets = context.scratch<int32_t>(count + 1);
  const auto distinct_ids = context.scratch<int64_t>(count);
  const auto live = context.scratch<int64_t>(1);
  find_groups(context, keys.Current(), count, num_rows, offsets.get(), distinct_ids.get(),
              live.get());
  std::shared_ptr<void> gains;
  if (bags.has_gains()) {
    gains = context.allocate(count, sum_bytes(dtype));
    with_sum_type(dtype, [&]<class S>() {
      write_gains(context, bags, payloads.Current(), static_cast<S*>(gains.get()));
    });
  }

  Groups groups;
  groups.bags = single_entry_bags(count, Indices(payloads.Current(), count));
  groups.bags.offsets = Indices(offsets.get(), count + 1);
  groups.bags.weights = gains.get();
  groups.distinct_ids = Indices(distinct_ids.get(), count);
  groups.live_bags = live.get();
  groups.memory = {payload_memory, offsets, distinct_ids, live, gains};
  return groups;
}

}  // namespace

Groups group_by_id(const Context& context, const Bags& bags, int64_t num_rows, DType dtype,
                   std::span<const Section> /*sections*/) {
  const int64_t largest_key = bags.padding_id == kNoPadding ? num_rows - 1 : num_rows;
  const int bits = bit_length(static_cast<uint64_t>(larger<int64_t>(largest_key, 1)));
  return bits <= 32 ? group_keys<uint32_t>(context, bags, num_rows, bits, dtype)
                    : group_keys<uint64_t>(context, bags, num_rows, bits, dtype);
}

}  // namespace tsg
