// The pooled lookup in a table that keeps only its non-zero rows.
#pragma once

#include "core/bags.h"
#include "device/context.h"
#include "index/compact_index.h"

namespace tsg {

// Pools the bags, whose offsets must have been checked, but whose ids need not be. If an id is out
// of range or the index is damaged, this reads nothing out of bounds, and sets `*missed` on the
// device.
void pool_compact(const Context& context, const CompactIndex& index, const Matrix& rows, Bags bags,
                  const Matrix& out, int64_t* missed, Indices targets = {});

}  // namespace tsg
