// From any 64-bit key to its row: open addressing, in a power of two of slots.
#pragma once

#include <optional>

#include "core/bags.h"
#include "core/random.h"
#include "device/context.h"

namespace tsg {

// A key lies in the first slot from its home on that was free. Exported models hold this layout and
// `home`, so both are frozen.
struct KeySlot {
  int64_t key;
  int64_t place;  // the low half: 1 + its row, or 0 if free; the high half: when it was last seen
};

struct KeyIndex {
  KeySlot* slots;
  uint64_t mask;  // one less than their number, which is at most 2^32

  TSG_HOST_DEVICE uint32_t home(int64_t key) const { return uint32_t(scramble(key) & mask); }
};

// Writes each key's row, kAbsentId or kSkippedId. If `now` is not 0, the keys that are found count
// as seen then. Adds the number of absent ones to `*absent`. Unless it is null, `seen_before`
// gets the time that each found entry read. The least of a key's is its time before this call.
void find_rows(const Context& context, KeyIndex index, Indices keys,
               std::optional<int64_t> padding_key, int64_t now, int32_t* rows, int64_t* absent,
               int32_t* seen_before);

// The keys are distinct, and new. Without a free slot a key is left out, so the caller makes room.
void insert_keys(const Context& context, KeyIndex index, Indices keys, Indices places);

// The distinct keys among the entries without a row, in the order in which they first occur.
class NewKeys {
 public:
  // On CUDA this waits for the stream.
  NewKeys(const Context& context, Indices keys, Indices rows, bool counted);

  int64_t size() const { return size_; }

  // `counts` is written only if they were counted.
  void write(int64_t* keys, int64_t* counts) const;

 private:
  const Context* context_;
  Indices keys_;
  Scratch<int64_t> before_;  // for each entry, the distinct keys that first occur before it
  Scratch<int64_t> counts_;  // at each key's first entry
  int64_t size_ = 0;
};

// Numbers keys as the ids of a sharded table: `shards` times the position of the key's first entry,
// plus its owner, which is its line of counters modulo `shards`. Padding becomes kSkippedId.
// `counts` gets the number of a key's entries, at the first of them.
void number_keys(const Context& context, Indices keys, std::optional<int64_t> padding_key,
                 uint64_t lines, int64_t shards, int64_t* ids, int64_t* counts);

inline constexpr int64_t kWordsPerCounterLine = 8;

// Counts that may be too high, but never too low. A key's counters share one cache line.
struct Counters {
  int64_t* words;
  int64_t lines;   // of all shards together
  int64_t shards;  // `words` has every such line
  int64_t enough;  // they stop here
};

// Adds all the counts, and then says of each key whether it has occurred enough.
void count_keys(const Context& context, Counters counters, Indices keys, Indices counts,
                bool* has_enough);

// The same, but it leaves the counters as they were.
void try_counting_keys(const Context& context, Counters counters, Indices keys, Indices counts,
                       bool* has_enough);

// Normal rows that depend on the seed and the key alone.
void draw_rows(const Context& context, const Matrix& table, Indices rows, Indices keys,
               uint64_t seed, double deviation);

}  // namespace tsg
