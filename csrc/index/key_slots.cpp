#include "index/key_slots.h"

#include "device/runs.h"
#include "index/probing.h"
#include "launch.h"

namespace tsg {
namespace {

template <class Key>
struct FindRows {
  KeySlots index;
  const Key* keys;
  int64_t step;
  int64_t num_rows;
  bool has_padding;
  int64_t padding_key;
  int64_t now;
  int32_t* rows;
  int64_t* absent;
  int32_t* seen_before;

  TSG_HOST_DEVICE int64_t find(int64_t j, uint64_t home) const {
    KeySlot* slot = slot_of(index, keys[j * step], home);
    const int64_t place = slot != nullptr ? atomic_read(&slot->place) : 0;
    const int64_t row = (place & KeySlot::kLowHalf) - 1;
    if (static_cast<uint64_t>(row) >= static_cast<uint64_t>(num_rows)) {
      return kAbsentId;
    }
    if (seen_before != nullptr) {
      seen_before[j] = static_cast<int32_t>(place >> 32);
    }
    // Skipping a redundant write lets cores go on sharing a hot key's cache line.
    if (now != 0 && place >> 32 != now) {
      atomic_write(&slot->place, now << 32 | (row + 1));
    }
    return row;
  }

  // `rows` first holds each key's home slot, so that the slots of later keys can be prefetched.
  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    for (const int64_t j : team.share(begin, end)) {
      rows[j * step] = static_cast<int32_t>(index.home(keys[j * step]));
    }
    for (const int64_t j : team.share(begin, smaller(end, begin + kProbeAhead))) {
      prefetch(index.slots + uint32_t(rows[j * step]), 1);
    }
    int64_t missed = 0;
    for (const int64_t j : team.share(begin, end)) {
      if (j + kProbeAhead < end) {
        prefetch(index.slots + uint32_t(rows[(j + kProbeAhead) * step]), 1);
      }
      const bool is_padding = has_padding && keys[j * step] == padding_key;
      const int64_t row = is_padding ? kSkippedId : find(j, uint32_t(rows[j * step]));
      rows[j * step] = static_cast<int32_t>(row);
      missed += row == kAbsentId ? 1 : 0;
    }
    if (missed = team.sum(missed); missed > 0 && team.leads()) {
      atomic_add(absent, missed);
    }
  }
};

}  // namespace

void find_rows(const Context& context, const Probe& probe, const KeyColumn& keys, int32_t* rows,
               int64_t* absent) {
  if (keys.size == 0) {
    return;
  }
  keys.keys.typed([&]<class Key>(const Key* typed) {
    for_each_run<kProbeRun>(
        context, keys.size, keys.size * kProbeWork,
        FindRows<Key>{probe.index, typed + keys.first, keys.step, probe.num_rows,
                      probe.padding_key.has_value(), probe.padding_key.value_or(0), probe.now,
                      rows + keys.first, absent, probe.seen_before});
  });
}

// An entry saw either its key's old time, or the new time that another entry had already written.
// Only the entries that saw the old time restore it.
void restore_times(const Context& context, const Probe& probe, const KeyColumn& keys,
                   const int32_t* rows, const int64_t* only_if) {
  const KeySlots index = probe.index;
  const int32_t* seen_before = probe.seen_before;
  const int64_t now = probe.now;
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    if (only_if != nullptr && *only_if == 0) {
      return;
    }
    if (const int64_t row = rows[keys.position(j)]; row >= 0 && seen_before[j] != now) {
      KeySlot* slot = slot_of(index, keys[j], index.home(keys[j]));
      atomic_write(&slot->place, KeySlot::of(keys[j], row, seen_before[j]).place);
    }
  });
}

void widen_rows(const Context& context, const KeyColumn& keys, const int32_t* rows, int64_t* out) {
  for_each(context, keys.size,
           [=] TSG_HOST_DEVICE(int64_t j) { out[keys.position(j)] = rows[keys.position(j)]; });
}

void insert_keys(const Context& context, KeySlots index, const KeySlot* added, int64_t count) {
  for_each_run<kProbeRun>(
      context, count, count * kProbeWork,
      [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
        for (const int64_t j : team.share(begin, end)) {
          prefetch(index.slots + index.home(added[smaller(j + kProbeAhead, end - 1)].key), 1);
          const KeySlot own = added[j];
          const uint64_t home = index.home(own.key);
          for (uint64_t step = 0; own.place != 0 && step <= index.mask; ++step) {
            KeySlot& slot = index.slots[(home + step) & index.mask];
            if (atomic_read(&slot.place) == 0 && atomic_replace(&slot.place, 0, own.place) == 0) {
              slot.key = own.key;
              break;
            }
          }
        }
      });
}

}  // namespace tsg
