// The pooled lookup in a table that keeps only its non-zero rows.
#pragma once

#include "core/bags.h"
#include "kernels/compact_index.h"
#include "kernels/context.h"

namespace tsg {

// The lookup, for bags whose ids alone are unchecked. Returns false, having read nothing out of
// bounds, if an id is out of range or the index is damaged. On CUDA this waits for the stream.
bool pool_compact(const Context& context, const CompactIndex& index, const Matrix& rows, Bags bags,
                  const Matrix& out, Indices targets = {});

}  // namespace tsg
