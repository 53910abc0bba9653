#include "index/hash_index.h"

#include "device/checks.h"
#include "device/device.h"
#include "launch.h"

namespace tsg {

void HashIndex::write_facts(const Context& context) const {
  auto* target = reinterpret_cast<IndexFacts*>(words);
  const IndexFacts own = facts;
  for_each(context, 1, [=] TSG_HOST_DEVICE(int64_t /*only*/) { *target = own; });
}

void HashIndex::clear_slots(const Context& context, int64_t keys) {
  facts.num_slots = slots_for(keys);
  zero_bytes(context, slots().slots, facts.num_slots * int64_t{sizeof(KeySlot)});
}

void HashIndex::list_keys(const Context& context, int64_t* keys, int64_t* last_seen) const {
  const KeySlot* all = slots().slots;
  const int64_t end = facts.end;
  for_each(context, end, [=] TSG_HOST_DEVICE(int64_t row) {
    keys[row] = 0;
    last_seen[row] = -1;
  });
  for_each(context, facts.num_slots, [=] TSG_HOST_DEVICE(int64_t i) {
    if (const int64_t row = all[i].row(); row >= 0 && row < end) {
      keys[row] = all[i].key;
      last_seen[row] = all[i].place >> 32;
    }
  });
}

void HashIndex::replace_keys(const Context& context, Indices keys, Indices rows,
                             Indices last_seen) {
  const auto memory = context.scratch<KeySlot>(keys.size);
  KeySlot* added = memory.get();
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t i) {
    added[i] = KeySlot::of(keys[i], rows[i], last_seen[i]);
  });
  facts.end = count_segments(context, rows);
  facts.num_free = facts.end - keys.size;
  clear_slots(context, keys.size);
  insert_keys(context, slots(), added, keys.size);
  int64_t* lowest = free_rows() + facts.num_free - 1;
  // Below the key in `rows[i]` lie `rows[i] - i` free rows.
  for_each(context, facts.num_free, [=] TSG_HOST_DEVICE(int64_t free) {
    lowest[-free] = free + first_reaching(rows.size, [&](int64_t i) { return rows[i] - i > free; });
  });
  write_facts(context);
}

void HashIndex::turn_clock_back(const Context& context) {
  KeySlot* all = slots().slots;
  for_each(context, facts.num_slots, [=] TSG_HOST_DEVICE(int64_t i) {
    const int64_t last_seen = larger<int64_t>(0, (all[i].place >> 32) - kLastTime / 2);
    all[i] = KeySlot::of(all[i].key, all[i].row(), last_seen);
  });
  facts.now -= kLastTime / 2;
  write_facts(context);
}

void find_owners(const Context& context, Indices keys, int64_t lines, int64_t shards,
                 int64_t* owners) {
  for_each(context, keys.size,
           [=] TSG_HOST_DEVICE(int64_t i) { owners[i] = owner_of(keys[i], lines, shards); });
}

}  // namespace tsg
