#include <algorithm>
#include <cstddef>

#include "core/error.h"
#include "serving/index_edits.h"

namespace tsg {
namespace {

// A hash table's slots, as they will be after the edits so far.
class SlotEdits {
 public:
  explicit SlotEdits(const HashIndex& index)
      : words(index.words), slots_(index.slots()), end_(index.facts.end) {}

  KeySlot at(uint64_t slot) const { return {words[word_of(slot)], words[word_of(slot) + 1]}; }

  void set(uint64_t slot, KeySlot value) {
    words.edits[word_of(slot)] = value.key;
    words.edits[word_of(slot) + 1] = value.place;
  }

  // Returns the key's slot, or the free slot that the key would get.
  uint64_t find(int64_t key) const {
    uint64_t slot = slots_.home(key);
    for (uint64_t step = 0; at(slot).place != 0 && at(slot).key != key; ++step) {
      require(step < slots_.mask,
              "its index is damaged: it has no free slot; rebuild the served model");
      slot = (slot + 1) & slots_.mask;
    }
    return slot;
  }

  // The row that the key had before the edits, or -1.
  int64_t row_of(int64_t key) const {
    const int64_t row = at(find(key)).row();
    require(row < end_,
            "its index is damaged: it points past the rows in use; rebuild the served model");
    return row;
  }

  // Backward-shift deletion: a later key moves into the hole if its probe sequence passes through
  // the hole, so no tombstone is left.
  void remove(int64_t key) {
    const uint64_t mask = slots_.mask;
    uint64_t hole = find(key);
    set(hole, {});
    for (uint64_t slot = (hole + 1) & mask; at(slot).place != 0; slot = (slot + 1) & mask) {
      if (((slot - slots_.home(at(slot).key)) & mask) >= ((slot - hole) & mask)) {
        set(std::exchange(hole, slot), at(slot));
        set(hole, {});
      }
    }
  }

  WordEdits words;

 private:
  static int64_t word_of(uint64_t slot) { return kFactWords + 2 * int64_t(slot); }

  KeySlots slots_;
  int64_t end_;
};

}  // namespace

KeyRoom room_for(const HashIndex& index, const std::vector<ChangedId>& keys) {
  constexpr size_t kAhead = 16;
  const SlotEdits slots(index);
  int64_t count = index.facts.end - index.facts.num_free;
  for (size_t i = 0; i < keys.size(); ++i) {
    const int64_t later = keys[smaller(i + kAhead, keys.size() - 1)].id;
    __builtin_prefetch(index.slots().slots + index.slots().home(later));
    count += int{keys[i].source != ChangedId::kDropped} - int{slots.row_of(keys[i].id) >= 0};
  }
  return {larger(count, index.facts.max_rows), larger(slots_for(count), index.facts.num_slots)};
}

HashIndex enlarge_index(const HashIndex& index, KeyRoom room, int64_t* zeros) {
  HashIndex larger_one{zeros, index.facts};
  larger_one.facts.max_rows = room.rows;
  larger_one.facts.num_slots = room.slots;
  memcpy(zeros, &larger_one.facts, sizeof(IndexFacts));
  std::copy_n(index.free_rows(), index.facts.num_free, larger_one.free_rows());
  const KeySlot* old = index.slots().slots;
  const KeySlots slots = larger_one.slots();
  if (room.slots == index.facts.num_slots) {
    std::copy_n(old, room.slots, slots.slots);
    return larger_one;
  }
  for (int64_t i = 0; i < index.facts.num_slots; ++i) {
    if (old[i].place != 0) {
      uint64_t slot = slots.home(old[i].key);
      while (slots.slots[slot].place != 0) {
        slot = (slot + 1) & slots.mask;
      }
      slots.slots[slot] = old[i];
    }
  }
  return larger_one;
}

KeyEdits edit_keys(const HashIndex& index, const std::vector<ChangedId>& keys) {
  SlotEdits slots(index);
  RowEdits rows;
  std::vector<ChangedId> added;
  std::vector<int64_t>& freed = rows.cleared;  // a row without a key is all zeros
  for (const auto [key, source] : keys) {
    const int64_t row = slots.row_of(key);
    if (row >= 0 && source == ChangedId::kDropped) {
      slots.remove(key);
      freed.push_back(row);
    } else if (row >= 0) {
      rows.written.add(row, source);
    } else if (source != ChangedId::kDropped) {
      added.push_back({key, source});
    }
  }
  IndexFacts facts = index.facts;
  for (const auto [key, source] : added) {
    int64_t row = 0;
    if (!freed.empty()) {
      row = freed.back();
      freed.pop_back();
    } else {
      row = facts.num_free > 0 ? index.free_rows()[--facts.num_free] : facts.end++;
      require(row >= 0 && row < facts.end,
              "its index is damaged: a free row is out of range; rebuild the served model");
    }
    slots.set(slots.find(key), KeySlot::of(key, row, facts.now));
    rows.written.add(row, source);
  }
  auto& edits = slots.words.edits;
  for (const int64_t row : freed) {
    edits[index.free_rows() - index.words + facts.num_free++] = row;
  }
  edits[offsetof(IndexFacts, end) / sizeof(int64_t)] = facts.end;
  edits[offsetof(IndexFacts, num_free) / sizeof(int64_t)] = facts.num_free;
  return {std::move(rows), std::move(slots.words)};
}

}  // namespace tsg
