// The first values of the rows that a hash table gives to new keys. Free slots among `added` are
// passed over.
#pragma once

#include "index/key_slots.h"

namespace tsg {

// Normal rows that depend on the seed and the key alone.
void draw_rows(const Context& context, const Matrix& table, const KeySlot* added, int64_t count,
               uint64_t seed, double deviation);

// Sets every element of those keys' rows.
void fill_rows(const Context& context, const Matrix& state, const KeySlot* added, int64_t count,
               double value);

}  // namespace tsg
