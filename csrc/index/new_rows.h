// The first values of the rows that a hash table gives to new keys. Free slots among `added` are
// passed over.
#pragma once

#include "index/key_slots.h"

namespace tsg {

// Draws the new keys' rows from a normal distribution. A row depends only on the seed and its key.
void draw_rows(const Context& context, const Matrix& table, const KeySlot* added, int64_t count,
               uint64_t seed, double deviation);

// Sets every element of the new keys' rows to `value`.
void fill_rows(const Context& context, const Matrix& state, const KeySlot* added, int64_t count,
               double value);

}  // namespace tsg
