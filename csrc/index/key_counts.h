// Counts keys: exactly within one batch, and approximately from batch to batch.
#pragma once

#include "index/key_slots.h"

namespace tsg {

// For each entry, writes the number of the first entry that has its key. At those first entries,
// `totals` gets the sum of the key's `counts`, which are ones if they are null. Unless `tags` is
// null, two entries have the same key only if `tags` is also equal at their positions.
void find_first_entries(const Context& context, const KeyColumn& keys, const int64_t* counts,
                        int64_t* firsts, int64_t* totals, const int64_t* tags = nullptr);

inline constexpr int64_t kWordsPerCounterLine = 8;
inline constexpr int kCountersPerKey = 3;

// A count-min sketch: a count may be too high, but never too low. A key's counters share one cache
// line.
struct Counters {
  int64_t* words;
  int64_t lines;   // of all shards together
  int64_t shards;  // `words` has one line in every `shards`
  int64_t enough;  // the count at which a counter saturates
};

// The shard that holds a key's line of counters, and so the key. Without any `lines`, the key's
// whole hash stands for its line.
TSG_HOST_DEVICE inline int64_t owner_of(int64_t key, int64_t lines, int64_t shards) {
  const uint64_t hash = scramble(~key);
  const uint64_t line = lines > 0 ? hash % lines : hash + (hash == UINT64_MAX ? 1 : 0);
  return static_cast<int64_t>((shards & (shards - 1)) == 0 ? line & (shards - 1) : line % shards);
}

// Adds the counts of distinct keys, and then writes 1 for each key that has occurred enough, and 0
// for the others. An entry whose count is 0 is no key. Unless it is null, `before` gets the
// kCountersPerKey words that each key had.
void count_keys(const Context& context, Counters counters, const int64_t* keys,
                const int64_t* counts, int64_t size, int64_t* has_enough, int64_t* before);

// Undoes `count_keys`, unless `only_if` points to a 0 on the device.
void restore_counts(const Context& context, Counters counters, const int64_t* keys, int64_t size,
                    const int64_t* before, const int64_t* only_if);

}  // namespace tsg
