// A hash table's index: which key has which row, and which rows are free.
//
// The index is one int64 vector of a fixed size: a header (IndexFacts), room for the slots of a
// full table, and the list of free rows. Only the slots and free rows in use are touched. Exported
// models hold this layout, so it is frozen. torch_sparsegrad/_tables/hash_index.py writes the
// settings.
#pragma once

#include <bit>
#include <vector>

#include "core/limits.h"
#include "index/key_counts.h"

namespace tsg {

inline constexpr int64_t kFewestSlots = 16;
inline constexpr int64_t kLastTime = INT32_MAX;  // a slot has 31 bits for its key's time

struct IndexFacts {
  // This value does not survive floating-point arithmetic, so it detects an index that has been
  // averaged, as by AveragedModel.
  static constexpr int64_t kSeal = 0x7473672d68617301;

  int64_t seal;
  int64_t max_rows;
  int64_t has_padding;
  int64_t padding_key;
  int64_t min_count;
  int64_t seed;
  double init_std;
  int64_t skips_when_full;
  int64_t lines;  // of counters, over all shards
  int64_t shards;
  // What lookups change.
  int64_t num_slots;     // at most half of them are in use
  int64_t end;           // no row from here on has a key
  int64_t num_free;      // rows below `end` that have no key
  int64_t now;           // the count of training lookups
  int64_t refused;       // entries whose keys found no room
  int64_t renumberings;  // evictions and loads, which give rows to other keys

  int64_t room() const { return max_rows - end + num_free; }

  // Whether this shard's share of the counters fits into `own_lines`. The facts must be sound.
  TSG_HOST_DEVICE bool counts_within(int64_t own_lines) const {
    return lines > 0 && (lines - 1) / shards < own_lines;
  }

  // Whether kernels can rely on these facts, in an index that was made for `rows` rows.
  TSG_HOST_DEVICE bool are_sound(int64_t rows, int64_t most_slots) const {
    const auto within = [](int64_t value, int64_t least, int64_t most) {
      return least <= value && value <= most;
    };
    return seal == kSeal && max_rows == rows && within(end, 0, rows) && within(num_free, 0, end) &&
           within(num_slots, larger(int64_t{kFewestSlots}, 2 * (end - num_free)), most_slots) &&
           (num_slots & (num_slots - 1)) == 0 && within(now, 0, kLastTime) &&
           within(min_count, 1, kMaxIds) && within(shards, 1, kMaxShards) && lines >= 0 &&
           within(refused, 0, INT64_MAX / 2);
  }
};

inline constexpr int64_t kFactWords = sizeof(IndexFacts) / sizeof(int64_t);

inline int64_t slots_for(int64_t keys) {
  return larger(kFewestSlots, int64_t(std::bit_ceil(uint64_t(2 * keys))));
}

inline int64_t index_words(int64_t max_rows) {
  return kFactWords + 2 * slots_for(max_rows) + max_rows;
}

// Inverts `index_words`, or returns -1 if no index has that many words. The slots take a power of
// two of words, which is more than the free rows take.
inline int64_t rows_of_index(int64_t words) {
  const auto rest = uint64_t(larger<int64_t>(words - kFactWords, 0));
  const auto rows = int64_t(rest - std::bit_floor(rest));
  return rows <= kMaxIds && index_words(rows) == words ? rows : -1;
}

struct HashIndex {
  int64_t* words;
  IndexFacts facts;  // the host's copy

  KeySlots slots() const {
    return {reinterpret_cast<KeySlot*>(words + kFactWords), uint64_t(facts.num_slots - 1)};
  }
  // The list of free rows, which are taken from its end. In a table that trains the list descends,
  // so the lowest row is reused first.
  int64_t* free_rows() const { return words + kFactWords + 2 * slots_for(facts.max_rows); }
  std::optional<int64_t> padding_key() const {
    return facts.has_padding != 0 ? std::optional(facts.padding_key) : std::nullopt;
  }

  void write_facts(const Context& context) const;

  // Empties the slots, and sizes them for this many keys.
  void clear_slots(const Context& context, int64_t keys);

  // For each row below `end`: its key, and when that was last seen, which is -1 for a free row.
  void list_keys(const Context& context, int64_t* keys, int64_t* last_seen) const;

  // Replaces all the index's keys. `keys` must be distinct, and `rows` must ascend.
  void replace_keys(const Context& context, Indices keys, Indices rows, Indices last_seen);

  // Subtracts half the clock's range from all times, so that `now` cannot overflow. Keys that were
  // last seen in the first half all get the time 0.
  void turn_clock_back(const Context& context);
};

void find_owners(const Context& context, Indices keys, int64_t lines, int64_t shards,
                 int64_t* owners);

}  // namespace tsg
