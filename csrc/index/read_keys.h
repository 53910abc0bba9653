// Finds keys' rows on a GPU without the host knowing the tables' facts or the features' bounds, and
// so without a wait. It changes no table.
#pragma once

#include "index/hash_index.h"
#include "lookup/stack.h"

namespace tsg {

// The index in which one feature's keys are found. A feature of plain ids has no words.
struct FeatureIndex {
  int64_t* words = nullptr;
  int64_t max_rows = 0;
  int64_t most_slots = 0;

  static FeatureIndex of(int64_t* words, int64_t rows) { return {words, rows, slots_for(rows)}; }
};

// Writes each key's row, kAbsentId or kSkippedId, at the key's position in `rows`. `indexes`, on
// the device, has an entry for each of the input's `features`. Unless it is null, `absent` is
// raised by each feature's number of keys without a row.
void read_keys(const Context& context, const StackInput& input, int64_t features,
               const FeatureIndex* indexes, int32_t* rows, int64_t* absent);

// Writes 1 for each key that has no row, and 0 for the others. The high 32 bits of `tables`, at a
// key's position, say which of the `indexes` on the device is the key's.
void mark_absent(const Context& context, const KeyColumn& keys, const int64_t* tables,
                 const FeatureIndex* indexes, int64_t num_indexes, int64_t* marks);

}  // namespace tsg
